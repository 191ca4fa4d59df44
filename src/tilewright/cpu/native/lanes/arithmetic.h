// Arithmetic on one lane, with the GPU's answer wherever C++ gives none.
#pragma once
#include <type_traits>

#include "lanes/apply.h"

namespace tw {
namespace {

template <class T>
struct Integer {
  using U = std::make_unsigned_t<T>;
  static constexpr U bits = 8 * sizeof(T);

  static T add(T a, T b) { return U(a) + U(b); }
  static T sub(T a, T b) { return U(a) - U(b); }
  static T mul(T a, T b) { return U(a) * U(b); }
  static T mul_high(T a, T b) {
    using Double = std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>;
    return Double(U(a)) * U(b) >> bits;
  }
  static T div(T a, T b) {
    if constexpr (sizeof(T) == 4) {
      // A double holds the quotient exactly enough, and its division is a vector instruction.
      const T quotient = double(a) / double(b == 0 || b == -1 ? 1 : b);
      return b == 0 ? -1 : b == -1 ? sub(0, a) : quotient;
    } else {
      return b == 0 ? -1 : b == -1 ? sub(0, a) : a / b;
    }
  }
  static T rem(T a, T b) { return b == 0 ? -1 : sub(a, mul(div(a, b), b)); }
  static T div_unsigned(T a, T b) { return b == 0 ? U(-1) : U(a) / U(b); }
  static T rem_unsigned(T a, T b) { return b == 0 ? U(-1) : U(a) % U(b); }
  static T both(T a, T b) { return a & b; }
  static T either(T a, T b) { return a | b; }
  static T differ(T a, T b) { return a ^ b; }
  static T shift_left(T a, T b) { return U(b) < bits ? U(a) << b : 0; }
  static T shift_right(T a, T b) { return a >> (U(b) < bits ? U(b) : bits - 1); }
  static T shift_right_unsigned(T a, T b) { return U(b) < bits ? U(a) >> b : 0; }
  static T abs(T a) { return a < 0 ? sub(0, a) : a; }
  static T min(T a, T b) { return a < b ? a : b; }
  static T max(T a, T b) { return a > b ? a : b; }
  static T min_unsigned(T a, T b) { return U(a) < U(b) ? a : b; }
  static T max_unsigned(T a, T b) { return U(a) > U(b) ? a : b; }
  static uint8_t low_bit(T a) { return a & 1; }
};

template <class T>
struct Float {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

  static T add(T a, T b) { return a + b; }
  static T sub(T a, T b) { return a - b; }
  static T mul(T a, T b) { return a * b; }
  static T div(T a, T b) { return a / b; }
  static T neg(T a) { return -a; }
  static T abs(T a) { return as_bits<T>(as_bits<Bits>(a) & Bits(-1) >> 1); }
  // These two prefer a number to a NaN, and the next two a NaN to a number.
  static T min(T a, T b) { return (a < b) | (b != b) ? a : b; }
  static T max(T a, T b) { return (a > b) | (b != b) ? a : b; }
  static T min_nan(T a, T b) { return (a < b) | (a != a) ? a : b; }
  static T max_nan(T a, T b) { return (a > b) | (a != a) ? a : b; }

  // Saturates. A NaN becomes zero, or only the top bit if either type has 64 bits.
  template <class To>
  static To to_integer(T a) {
    constexpr To high = std::make_unsigned_t<To>(-1) >> std::is_signed_v<To>;
    constexpr To low = std::is_signed_v<To> ? To(-high - 1) : 0;
    const To inside = (a > T(low)) & (a < T(high)) ? a : T(0);
    constexpr To of_nan = sizeof(T) == 8 || sizeof(To) == 8 ? To(1) << (8 * sizeof(To) - 1) : 0;
    return a <= T(low) ? low : a >= T(high) ? high : a != a ? of_nan : inside;
  }
};

template <class T>
struct Compare {
  static uint8_t equal(T a, T b) { return a == b; }
  static uint8_t unequal(T a, T b) { return a != b; }
  static uint8_t less(T a, T b) { return a < b; }
  static uint8_t at_most(T a, T b) { return a <= b; }
};

template <class T>
T choose(uint8_t condition, T a, T b) {
  return condition ? a : b;
}

template <class From, class To>
To cast(From a) {
  return a;
}

float narrow_toward_zero(double a) {
  const float nearest = a;
  const bool too_far = Float<double>::abs(nearest) > Float<double>::abs(a);
  return as_bits<float>(as_bits<uint32_t>(nearest) - too_far);
}

// Rounding this result again, to a narrower type, is the same as rounding `a` to that type once.
float narrow_to_odd(double a) {
  const float truncated = narrow_toward_zero(a);
  return as_bits<float>(as_bits<uint32_t>(truncated) | (truncated != a));
}

}  // namespace
}  // namespace tw
