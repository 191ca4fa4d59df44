// Python's numbers. Where Python would raise, or need more than 64 bits, the call fails.
#pragma once
#include <stdint.h>

#include <initializer_list>

#include "tilewright.h"

namespace tw {

[[noreturn]] void fail(tw_status status, const char* message);
[[noreturn]] void overflow();

inline void require(bool condition, const char* message) {
  if (!condition) fail(TW_BAD_ARGUMENT, message);
}

struct Int {
  constexpr Int(int64_t value = 0) : value(value) {}
  int64_t value;
};

inline Int operator+(Int a, Int b) {
  if (__builtin_add_overflow(a.value, b.value, &a.value)) overflow();
  return a;
}
inline Int operator-(Int a, Int b) {
  if (__builtin_sub_overflow(a.value, b.value, &a.value)) overflow();
  return a;
}
inline Int operator*(Int a, Int b) {
  if (__builtin_mul_overflow(a.value, b.value, &a.value)) overflow();
  return a;
}
inline Int operator-(Int a) { return Int(0) - a; }
inline bool operator==(Int a, Int b) { return a.value == b.value; }
inline bool operator!=(Int a, Int b) { return a.value != b.value; }
inline bool operator<(Int a, Int b) { return a.value < b.value; }
inline bool operator<=(Int a, Int b) { return a.value <= b.value; }

// The quotient rounds down, and the remainder has the sign of the divisor.
Int floordiv(Int a, Int b);
Int mod(Int a, Int b);
Int next_power_of_2(Int n);
Int bit_length(Int n);
Int shift_left(Int n, Int places);
Int shift_right(Int n, Int places);
inline Int min(Int a, Int b) { return b < a ? b : a; }
inline Int max(Int a, Int b) { return a < b ? b : a; }
inline Int bit_and(Int a, Int b) { return a.value & b.value; }
inline Int bit_or(Int a, Int b) { return a.value | b.value; }
inline Int bit_xor(Int a, Int b) { return a.value ^ b.value; }
inline bool fits32(Int n) { return n.value == int32_t(n.value); }

Int round_up(double x);
Int round_down(double x);
Int round_even(double x);
Int round_in(double x);
double divide(double a, double b);
double power(double base, double exponent);
double real_sqrt(double x);
double real_log(double x);
double real_log2(double x);
double real_exp(double x);
inline double magnitude(double x) { return __builtin_fabs(x); }
inline double real(Int n) { return double(n.value); }

// An address, on the device or the host. Offsets count bytes.
struct Ptr {
  explicit Ptr(const void* data = nullptr) : data(static_cast<char*>(const_cast<void*>(data))) {}
  char* data;
};

inline Int address(Ptr p) { return int64_t(reinterpret_cast<intptr_t>(p.data)); }
inline Ptr operator+(Ptr p, Int bytes) {
  return Ptr(reinterpret_cast<void*>((address(p) + bytes).value));
}
inline bool divisible(Int n, int64_t by) { return n.value % by == 0; }
inline bool aligned(Ptr p) { return address(p).value % 16 == 0; }

struct Range {
  Int address, size_bytes;
  bool is_written;
};
// Whether no range that is written overlaps another.
bool apart(std::initializer_list<Range> ranges);

// One parameter of a kernel, in the low bytes. Narrower integers wrap, as Triton's launcher has it.
struct Arg {
  Arg(Ptr p) : bits(address(p).value) {}
  explicit Arg(int64_t bits, bool is_tensor_map = false)
      : bits(bits), is_tensor_map(is_tensor_map) {}
  int64_t bits;
  bool is_tensor_map = false;  // then `bits` numbers the maps of this launch
};

inline Arg i1(bool value) { return Arg(value); }
inline Arg i8(Int n) { return Arg(int8_t(n.value)); }
inline Arg i16(Int n) { return Arg(int16_t(n.value)); }
inline Arg i32(Int n) { return Arg(int32_t(n.value)); }
inline Arg i64(Int n) { return Arg(n.value); }
Arg fp16(double x);
Arg bf16(double x);
Arg fp32(double x);
Arg fp64(double x);
// The CPU engine holds 16-bit floats as 32-bit ones.
Arg wide_fp16(double x);
Arg wide_bf16(double x);

}  // namespace tw
