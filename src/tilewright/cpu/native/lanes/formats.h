// Narrow types: how the GPU rounds to them, and how they lie in memory.
#pragma once
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <cmath>

#include "lanes/apply.h"

namespace tw {
namespace {

constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7f800000;

// A float with fewer exponent bits than float32.
template <class Bits, int exponent_bits, int mantissa_bits, uint32_t largest, bool has_infinity,
          int bias = (1 << (exponent_bits - 1)) - 1>
struct SmallFloat {
  static constexpr int dropped = 23 - mantissa_bits, sign_shift = 32 - 8 * sizeof(Bits);
  static constexpr uint32_t rebias = (127 - bias) << 23;
  static constexpr uint32_t least_normal = rebias + (1 << 23);
  static constexpr uint32_t magnitude_mask = (1 << (exponent_bits + mantissa_bits)) - 1;
  static constexpr uint32_t largest_wide = (largest << dropped) + rebias;
  // Adding this float leaves a subnormal's mantissa in the lowest bits of the sum.
  static constexpr uint32_t subnormal_anchor = least_normal + (dropped << 23);

  static float decode(Bits bits) {
    const uint32_t size = bits & magnitude_mask;
    const float subnormal =
        as_bits<float>(subnormal_anchor + size) - as_bits<float>(subnormal_anchor);
    uint32_t wide =
        size < (1 << mantissa_bits) ? as_bits<uint32_t>(subnormal) : (size << dropped) + rebias;
    if (size > largest) wide |= kInfinity;
    return as_bits<float>(wide | (uint32_t(bits) << sign_shift & kSign));
  }

  static Bits encode(float value) {
    const uint32_t wide = as_bits<uint32_t>(value), size = wide & ~kSign;
    const float anchored = as_bits<float>(size) + as_bits<float>(subnormal_anchor);
    uint32_t bits = size < least_normal ? as_bits<uint32_t>(anchored) - subnormal_anchor
                                        : (size - rebias) >> dropped;
    if (size >= kInfinity) bits = has_infinity ? size >> dropped & magnitude_mask : magnitude_mask;
    return bits | (wide & kSign) >> sign_shift;
  }

  // Conversions to 8 bits saturate on the GPU, infinities included; float16 overflows.
  template <bool toward_zero>
  static float round(float value) {
    const uint32_t wide = as_bits<uint32_t>(value), size = wide & ~kSign;
    const uint32_t bounded = size < largest_wide + (1 << 23) ? size : largest_wide + (1 << 23);
    const uint32_t exponent = bounded < least_normal ? least_normal : bounded & kInfinity;
    const float anchor = as_bits<float>(exponent + (dropped << 23));
    float nearest = (as_bits<float>(bounded) + anchor) - anchor;
    const float unit = as_bits<float>(exponent - (mantissa_bits << 23));
    if (toward_zero && nearest > as_bits<float>(bounded)) nearest -= unit;
    uint32_t result = as_bits<uint32_t>(nearest);
    const bool overflows = sizeof(Bits) == 2 && (!toward_zero || size == kInfinity);
    if (result > largest_wide) result = overflows ? kInfinity : largest_wide;
    return as_bits<float>(size > kInfinity ? ~kSign : result | (wide & kSign));
  }
};

using Half = SmallFloat<uint16_t, 5, 10, 0x7bff, true>;
using E5M2 = SmallFloat<uint8_t, 5, 2, 0x7b, true>;
using E4M3 = SmallFloat<uint8_t, 4, 3, 0x7e, false>;

// AMD's 8-bit floats have a bias that is one higher, no infinity, and NaN where -0 would be.
template <int exponent_bits>
struct Fnuz {
  using Finite =
      SmallFloat<uint8_t, exponent_bits, 7 - exponent_bits, 0x7f, false, 1 << (exponent_bits - 1)>;
  static constexpr uint8_t kNan = 0x80;

  static float decode(uint8_t bits) { return bits == kNan ? NAN : Finite::decode(bits); }
  static uint8_t encode(float value) { return value != value ? kNan : Finite::encode(value); }
  // Finite numbers saturate. Adding 0 turns -0 into 0.
  template <bool toward_zero>
  static float round(float value) {
    const bool finite = (as_bits<uint32_t>(value) & ~kSign) < kInfinity;
    return finite ? Finite::template round<toward_zero>(value) + 0.f : NAN;
  }
};

struct BFloat {
  static float decode(uint16_t bits) { return as_bits<float>(uint32_t(bits) << 16); }
  static uint16_t encode(float value) { return as_bits<uint32_t>(value) >> 16; }
  template <bool toward_zero>
  static float round(float value) {
    const uint32_t wide = as_bits<uint32_t>(value);
    const uint32_t raised = toward_zero ? wide : wide + 0x7fff + (wide >> 16 & 1);
    return as_bits<float>(((wide & ~kSign) > kInfinity ? ~kSign : raised) & 0xffff0000);
  }
};

template <class Narrow>
struct SmallInteger {
  static int32_t decode(Narrow bits) { return bits; }
  static Narrow encode(int32_t value) { return value; }
  static int32_t round(int32_t value) { return Narrow(value); }
};

template <auto function>
void convert(void* out, const void* in, int64_t count) {
  each<function>(out, &in, count);
}

template <class T, T (*function)(T)>
void in_place(void* lanes, int64_t count) {
  T* at = static_cast<T*>(lanes);
  for (int64_t i = 0; i < count; i++) at[i] = function(at[i]);
}

#ifdef __F16C__
// The processor's conversions change the bits of some NaNs, so a tile with one takes the slow way.
void decode_half(void* out, const void* in, int64_t count) {
  __m256 nan = _mm256_setzero_ps();
#pragma GCC unroll 1  // most runs are a few vectors long
  for (int64_t i = 0; i < count / 8; i++) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(in) + i));
    nan = _mm256_or_ps(nan, _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q));
    _mm256_storeu_ps(static_cast<float*>(out) + 8 * i, wide);
  }
  if (count % 8 || _mm256_movemask_ps(nan)) convert<Half::decode>(out, in, count);
}

void encode_half(void* out, const void* in, int64_t count) {
  __m256 nan = _mm256_setzero_ps();
  for (int64_t i = 0; i < count / 8; i++) {
    const __m256 wide = _mm256_loadu_ps(static_cast<const float*>(in) + 8 * i);
    nan = _mm256_or_ps(nan, _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q));
    _mm_storeu_si128(static_cast<__m128i*>(out) + i, _mm256_cvtps_ph(wide, 0));
  }
  if (count % 8 || _mm256_movemask_ps(nan)) convert<Half::encode>(out, in, count);
}

void round_half(void* lanes, int64_t count) {
  float* at = static_cast<float*>(lanes);
  for (; count >= 8; count -= 8, at += 8)
    _mm256_storeu_ps(at, _mm256_cvtph_ps(_mm256_cvtps_ph(_mm256_loadu_ps(at), 0)));
  in_place<float, Half::round<false>>(at, count);
}
#else
constexpr Convert decode_half = convert<Half::decode>, encode_half = convert<Half::encode>;
constexpr Round round_half = in_place<float, Half::round<false>>;
#endif

template <class Format>
Round rounding(bool toward_zero) {
  return toward_zero ? in_place<float, Format::template round<true>>
                     : in_place<float, Format::template round<false>>;
}

Round find_round(DType type, bool toward_zero) {
  switch (type) {
    case DType::i8: return in_place<int32_t, SmallInteger<int8_t>::round>;
    case DType::i16: return in_place<int32_t, SmallInteger<int16_t>::round>;
    case DType::e4m3: return rounding<E4M3>(toward_zero);
    case DType::e5m2: return rounding<E5M2>(toward_zero);
    case DType::e4m3fnuz: return rounding<Fnuz<4>>(toward_zero);
    case DType::e5m2fnuz: return rounding<Fnuz<5>>(toward_zero);
    case DType::f16: return toward_zero ? rounding<Half>(true) : round_half;
    case DType::bf16: return rounding<BFloat>(toward_zero);
    default: return nullptr;
  }
}

struct Codec {
  Convert decode, encode;
};

template <class Format>
constexpr Codec codec{convert<Format::decode>, convert<Format::encode>};

Codec find_codec(DType type) {
  switch (type) {
    case DType::i8: return codec<SmallInteger<int8_t>>;
    case DType::i16: return codec<SmallInteger<int16_t>>;
    case DType::e4m3: return codec<E4M3>;
    case DType::e5m2: return codec<E5M2>;
    case DType::e4m3fnuz: return codec<Fnuz<4>>;
    case DType::e5m2fnuz: return codec<Fnuz<5>>;
    case DType::f16: return {decode_half, encode_half};
    case DType::bf16: return codec<BFloat>;
    default: return {};
  }
}

}  // namespace
}  // namespace tw
