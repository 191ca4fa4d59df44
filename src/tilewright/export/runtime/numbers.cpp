#include "numbers.h"

#include <math.h>
#include <string.h>

#include <algorithm>
#include <vector>

namespace tw {
namespace {

Int whole(double x) {
  if (!(x >= -0x1p63 && x < 0x1p63)) overflow();
  return int64_t(x);
}

void require_divisor(bool is_not_zero) {
  if (!is_not_zero) fail(TW_UNSUPPORTED, "the function divides by zero");
}

double in_range(double x, double result) {
  if (isnan(result) ? !isnan(x) : isinf(result) && isfinite(x))
    fail(TW_UNSUPPORTED, "the function takes a root, a logarithm or a power out of its range");
  return result;
}

// The nearest number that has 11 significant bits, and no bit below 2^-24.
double as_half(double x) {
  if (!isfinite(x)) return x;
  if (fabs(x) >= 65520) return copysign(INFINITY, x);
  int exponent;
  frexp(x, &exponent);
  const int last = exponent - 11 < -24 ? -24 : exponent - 11;
  return ldexp(nearbyint(ldexp(x, -last)), last);
}

}  // namespace

void overflow() {
  fail(TW_UNSUPPORTED, "a number that the function computes does not fit 64 bits");
}

Int floordiv(Int a, Int b) {
  require_divisor(b != 0);
  if (b == -1) return -a;
  return a.value / b.value - (a.value % b.value != 0 && (a < 0) != (b < 0));
}

Int mod(Int a, Int b) {
  require_divisor(b != 0);
  const Int rest = b == -1 ? 0 : a.value % b.value;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

Int bit_length(Int n) {
  const uint64_t bits = n < 0 ? -uint64_t(n.value) : n.value;
  return bits ? 64 - __builtin_clzll(bits) : 0;
}

Int next_power_of_2(Int n) { return 0 < n ? shift_left(1, bit_length(n - 1)) : 0; }

Int shift_right(Int n, Int places) {
  if (places < 0) fail(TW_UNSUPPORTED, "the function shifts by a negative count");
  return n.value >> min(places, 63).value;
}

Int shift_left(Int n, Int places) {
  const Int shifted = int64_t(uint64_t(n.value) << (places.value & 63));
  if (shift_right(shifted, places) != n || (63 < places && n != 0)) overflow();
  return shifted;
}

Int round_up(double x) { return whole(ceil(x)); }
Int round_down(double x) { return whole(floor(x)); }
Int round_even(double x) { return whole(nearbyint(x)); }
Int round_in(double x) { return whole(trunc(x)); }

double divide(double a, double b) {
  require_divisor(b != 0);
  return a / b;
}

double power(double base, double exponent) {
  const double result = pow(base, exponent);
  if (!isfinite(result) && isfinite(base) && isfinite(exponent))
    fail(TW_UNSUPPORTED, "the function takes a power that is no finite real number");
  return result;
}

double real_sqrt(double x) { return in_range(x, sqrt(x)); }
double real_log(double x) { return in_range(x, log(x)); }
double real_log2(double x) { return in_range(x, log2(x)); }
double real_exp(double x) { return in_range(x, exp(x)); }

bool apart(std::initializer_list<Range> ranges) {
  std::vector<Range> sorted(ranges);
  std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.address < b.address; });
  Int end = INT64_MIN, written_end = INT64_MIN;
  for (const Range& range : sorted) {
    if (range.size_bytes <= 0) continue;
    if (range.address < (range.is_written ? end : written_end)) return false;
    end = max(end, range.address + range.size_bytes);
    if (range.is_written) written_end = max(written_end, range.address + range.size_bytes);
  }
  return true;
}

Arg fp64(double x) {
  int64_t bits;
  memcpy(&bits, &x, sizeof bits);
  return Arg(bits);
}

Arg fp32(double x) {
  const float narrow = float(x);
  int32_t bits;
  memcpy(&bits, &narrow, sizeof bits);
  return Arg(bits);
}

Arg bf16(double x) { return Arg(fp32(x).bits >> 16); }  // Triton's launcher truncates too
Arg wide_bf16(double x) { return Arg(fp32(x).bits & ~int64_t(0xFFFF)); }
Arg wide_fp16(double x) { return fp32(as_half(x)); }

Arg fp16(double x) {
  const double size = fabs(as_half(x));
  int64_t bits = isnan(size) ? 0x7E00 : 0x7C00;
  if (size < 0x1p-14) bits = int64_t(size * 0x1p24);
  else if (isfinite(size)) bits = (fp32(size).bits >> 13) - ((127 - 15) << 10);
  return Arg(signbit(x) ? bits | 0x8000 : bits);
}

}  // namespace tw
