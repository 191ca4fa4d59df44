// The float32 functions that kernels spend their time in, written without branches so that they
// vectorise. Each is within a few units in the last place, which is closer than the GPU's own.
#pragma once
#include "lanes/apply.h"

namespace tw {
namespace {

template <class... Rest>
inline float polynomial(float x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return lowest;
#ifdef __FMA__
  else return __builtin_fmaf(polynomial(x, rest...), x, lowest);
#else
  else return polynomial(x, rest...) * x + lowest;
#endif
}

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;
// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this rounds a small float to an integer, which the sum's lowest bits then hold.
constexpr float kRounder = 12582912.0f;

inline float exp_near_zero(float r) {
  return polynomial(r, 1.f, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

// e^r * 2^n, for |r| <= ln(2)/2. Two factors reach the subnormals and infinity.
inline float scaled_exp(float r, float n_plus_rounder) {
  const int32_t n = as_bits<int32_t>(n_plus_rounder) - as_bits<int32_t>(kRounder), half = n >> 1;
  return exp_near_zero(r) * as_bits<float>(uint32_t(half + 127) << 23) *
         as_bits<float>(uint32_t(n - half + 127) << 23);
}

// The same bits, if the result is a normal number.
inline float scaled_exp_normal(float r, float n_plus_rounder) {
  return as_bits<float>(as_bits<uint32_t>(exp_near_zero(r)) +
                        (as_bits<uint32_t>(n_plus_rounder) << 23));
}

template <auto scaled>
inline float exp_in_range(float x) {
  const float rounded = polynomial(x, kRounder, kLog2E), n = rounded - kRounder;
  return scaled(polynomial(n, polynomial(n, x, -kLn2High), -kLn2Low), rounded);
}

// Lanes that underflow are computed at zero, because subnormals are slow on some processors.
inline float exp_f32(float x) {
  const float inside = x < -104.f ? 0.f : x > 89.f ? 89.f : x;
  return x < -104.f ? 0.f : exp_in_range<scaled_exp>(inside);
}

// Most lanes are far from both ends, and then take little more than half the work.
inline void exp_lanes(void* out, const void* const* in, int64_t count) {
  constexpr int64_t kStrip = 256;
  for (int64_t at = 0; at < count; at += kStrip) {
    const float* from = static_cast<const float*>(in[0]) + at;
    const int64_t length = count - at < kStrip ? count - at : kStrip;
    int32_t most = 0;
    for (int64_t i = 0; i < length; i++) {
      const int32_t size = as_bits<int32_t>(from[i]) & INT32_MAX;
      most = size > most ? size : most;
    }
    float* to = static_cast<float*>(out) + at;
    if (most < as_bits<int32_t>(86.f)) apply_to<exp_in_range<scaled_exp_normal>>(to, length, from);
    else apply_to<exp_f32>(to, length, from);
  }
}

inline float exp2_f32(float x) {
  const float inside = x < -150.f ? 0.f : x > 129.f ? 129.f : x;
  const float rounded = inside + kRounder;
  return x < -150.f ? 0.f : scaled_exp((inside - (rounded - kRounder)) * kLn2, rounded);
}

// Splits x into 2^n * m with m near one, and takes ln m = 2 atanh((m - 1) / (m + 1)).
template <bool base_two>
inline float log_f32(float x) {
  const bool tiny = x < 0x1p-126f;
  const int32_t bits = as_bits<int32_t>(tiny ? x * 0x1p23f : x) & INT32_MAX;
  const int32_t exponent = (bits - as_bits<int32_t>(0.707106781f)) >> 23;
  const float f = as_bits<float>(uint32_t(bits) - (uint32_t(exponent) << 23)) - 1.f;
  const float n = exponent - (tiny ? 23 : 0), s = f / (2.f + f), square = s * s;
  const float ln = f - s * (f - square * polynomial(square, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f));
  const float result =
      base_two ? polynomial(ln, n, kLog2E) : polynomial(n, polynomial(n, ln, kLn2Low), kLn2High);
  const float edge = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? result : edge;
}

inline float tanh_f32(float x) {
  const float size = __builtin_fabsf(x);
  const float series = size * polynomial(x * x, 1.f, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f,
                                         -1382 / 155925.f, 21844 / 6081075.f);
  const float decay = exp_f32(-2.f * (size > 10.f ? 10.f : size));
  return __builtin_copysignf(size < 0.4f ? series : (1.f - decay) / (1.f + decay), x);
}

// Taylor's series near zero; beyond, formula 7.1.26 of Abramowitz and Stegun.
inline float erf_f32(float x) {
  const float size = __builtin_fabsf(x) > 4.f ? 4.f : __builtin_fabsf(x), square = size * size;
  const float series = 1.12837917f * size *
                       polynomial(square, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f,
                                  -1 / 1320.f, 1 / 9360.f, -1 / 75600.f, 1 / 685440.f);
  const float t = 1.f / polynomial(size, 1.f, 0.3275911f);
  const float tail =
      exp_f32(-square) * t *
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return __builtin_copysignf(size < 0.9f ? series : 1.f - tail, x);
}

}  // namespace
}  // namespace tw
