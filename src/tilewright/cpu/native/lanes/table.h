// Every vector loop by name. A source file includes this once for its instruction set.
#pragma once
#include "lanes/arithmetic.h"
#include "lanes/chain.h"
#include "lanes/copy.h"
#include "lanes/formats.h"
#include "lanes/products.h"
#include "lanes/transcendental.h"

namespace tw {
namespace {

using Bool = Integer<uint8_t>;

constexpr Named<Kernel> kBoolKernels[] = {
    {"and", each<Bool::both>},
    {"or", each<Bool::either>},
    {"xor", each<Bool::differ>},
    {"select", each<choose<uint8_t>>},
    {"zext.i32", each<cast<uint8_t, int32_t>>},
    {"zext.i64", each<cast<uint8_t, int64_t>>},
};

template <class T, class I = Integer<T>, class U = typename I::U>
constexpr Named<Kernel> kIntegerKernels[] = {
    {"add", each<I::add>},
    {"sub", each<I::sub>},
    {"mul", each<I::mul>},
    {"mulhi", each<I::mul_high>},
    {"div", each<I::div>},
    {"rem", each<I::rem>},
    {"udiv", each<I::div_unsigned>},
    {"urem", each<I::rem_unsigned>},
    {"and", each<I::both>},
    {"or", each<I::either>},
    {"xor", each<I::differ>},
    {"shl", each<I::shift_left>},
    {"shr", each<I::shift_right>},
    {"ushr", each<I::shift_right_unsigned>},
    {"abs", each<I::abs>},
    {"min", each<I::min>},
    {"max", each<I::max>},
    {"umin", each<I::min_unsigned>},
    {"umax", each<I::max_unsigned>},
    {"eq", each<Compare<T>::equal>},
    {"ne", each<Compare<T>::unequal>},
    {"lt", each<Compare<T>::less>},
    {"le", each<Compare<T>::at_most>},
    {"ult", each<Compare<U>::less>},
    {"ule", each<Compare<U>::at_most>},
    {"select", each<choose<T>>},
    {"resize.i1", each<I::low_bit>},
    {"resize.i32", each<cast<T, int32_t>>},
    {"resize.i64", each<cast<T, int64_t>>},
    {"zext.i64", each<cast<U, int64_t>>},
    {"itof.f32", each<cast<T, float>>},
    {"itof.f64", each<cast<T, double>>},
    {"utof.f32", each<cast<U, float>>},
    {"utof.f64", each<cast<U, double>>},
};

template <class T, class F = Float<T>>
constexpr Named<Kernel> kFloatKernels[] = {
    {"fadd", each<F::add>},
    {"fsub", each<F::sub>},
    {"fmul", each<F::mul>},
    {"fdiv", each<F::div>},
    {"fneg", each<F::neg>},
    {"fabs", each<F::abs>},
    {"fmin", each<F::min>},
    {"fmax", each<F::max>},
    {"fmin_nan", each<F::min_nan>},
    {"fmax_nan", each<F::max_nan>},
    {"feq", each<Compare<T>::equal>},
    {"fne", each<Compare<T>::unequal>},
    {"flt", each<Compare<T>::less>},
    {"fle", each<Compare<T>::at_most>},
    {"select", each<choose<typename F::Bits>>},
    {"fcast.f32", each<cast<T, float>>},
    {"fcast.f64", each<cast<T, double>>},
    {"ftoi.i32", each<F::template to_integer<int32_t>>},
    {"ftoi.i64", each<F::template to_integer<int64_t>>},
    {"ftou.i32", each<F::template to_integer<uint32_t>>},
    {"ftou.i64", each<F::template to_integer<uint64_t>>},
};

template <int which, float (*function)(float, float)>
void beside_scalar(void* out, const void* const* in, int64_t count) {
  const float scalar = *static_cast<const float*>(in[which]);
  const float* __restrict tile = static_cast<const float*>(in[1 - which]);
  float* __restrict to = static_cast<float*>(out);
  for (int64_t i = 0; i < count; i++)
    to[i] = which ? function(tile[i], scalar) : function(scalar, tile[i]);
}

template <int which, class F = Float<float>>
constexpr Named<Kernel> kScalarKernels[] = {
    {"fadd", beside_scalar<which, F::add>}, {"fsub", beside_scalar<which, F::sub>},
    {"fmul", beside_scalar<which, F::mul>}, {"fdiv", beside_scalar<which, F::div>},
    {"fmin", beside_scalar<which, F::min>}, {"fmax", beside_scalar<which, F::max>},
};

Kernel find_with_scalar(const char* name, DType type, int which) {
  if (type != DType::f32) return nullptr;
  return find(which ? kScalarKernels<1> : kScalarKernels<0>, name);
}

constexpr Named<Kernel> kSingleMath[] = {
    {"exp", exp_lanes},
    {"exp2", each<exp2_f32>},
    {"log", each<log_f32<false>>},
    {"log2", each<log_f32<true>>},
    {"tanh", each<tanh_f32>},
    {"erf", each<erf_f32>},
    {"sin", each<+[](float x) { return __builtin_sinf(x); }>},
    {"cos", each<+[](float x) { return __builtin_cosf(x); }>},
    {"sqrt", each<+[](float x) { return __builtin_sqrtf(x); }>},
    {"rsqrt", each<+[](float x) { return 1 / __builtin_sqrtf(x); }>},
    {"floor", each<+[](float x) { return __builtin_floorf(x); }>},
    {"ceil", each<+[](float x) { return __builtin_ceilf(x); }>},
    {"frem", each<+[](float x, float y) { return __builtin_fmodf(x, y); }>},
    {"fma", each<+[](float x, float y, float z) { return __builtin_fmaf(x, y, z); }>},
};

constexpr Named<Kernel> kDoubleMath[] = {
    {"exp", each<+[](double x) { return __builtin_exp(x); }>},
    {"exp2", each<+[](double x) { return __builtin_exp2(x); }>},
    {"log", each<+[](double x) { return __builtin_log(x); }>},
    {"log2", each<+[](double x) { return __builtin_log2(x); }>},
    {"tanh", each<+[](double x) { return __builtin_tanh(x); }>},
    {"erf", each<+[](double x) { return __builtin_erf(x); }>},
    {"sin", each<+[](double x) { return __builtin_sin(x); }>},
    {"cos", each<+[](double x) { return __builtin_cos(x); }>},
    {"sqrt", each<+[](double x) { return __builtin_sqrt(x); }>},
    {"rsqrt", each<+[](double x) { return 1 / __builtin_sqrt(x); }>},
    {"floor", each<+[](double x) { return __builtin_floor(x); }>},
    {"ceil", each<+[](double x) { return __builtin_ceil(x); }>},
    {"frem", each<+[](double x, double y) { return __builtin_fmod(x, y); }>},
    {"fma", each<+[](double x, double y, double z) { return __builtin_fma(x, y, z); }>},
    {"fcast_to_zero.f32", each<narrow_toward_zero>},
    {"fcast_to_odd.f32", each<narrow_to_odd>},
};

template <class T, class U = std::make_unsigned_t<T>>
constexpr Named<Fold> kIntegerFolds[] = {
    {"add", fold<U, kSum>},   {"min", fold<T, kLeast>},  {"max", fold<T, kGreatest>},
    {"or", fold<T, kEither>}, {"xor", fold<T, kParity>},
};

template <class T>
constexpr Named<Fold> kFloatFolds[] = {
    {"fadd", fold<T, kSum>}, {"fmin", fold<T, kLeast>}, {"fmax", fold<T, kGreatest>}};

Kernel find_kernel(const char* name, DType type) {
  switch (type) {
    case DType::i1: return find(kBoolKernels, name);
    case DType::i32: return find(kIntegerKernels<int32_t>, name);
    case DType::i64: return find(kIntegerKernels<int64_t>, name);
    case DType::f32: return find(kSingleMath, name, find(kFloatKernels<float>, name));
    case DType::f64: return find(kDoubleMath, name, find(kFloatKernels<double>, name));
    default: return nullptr;
  }
}

Fold find_fold(const char* name, DType type) {
  switch (type) {
    case DType::i32: return find(kIntegerFolds<int32_t>, name);
    case DType::i64: return find(kIntegerFolds<int64_t>, name);
    case DType::f32: return find(kFloatFolds<float>, name);
    case DType::f64: return find(kFloatFolds<double>, name);
    default: return nullptr;
  }
}

Fold find_scan(const char* name, DType type) {
  if (__builtin_strcmp(name, is_float(type) ? "fadd" : "add")) return nullptr;
  switch (type) {
    case DType::i32: return running_sum<uint32_t, uint32_t>;
    case DType::i64: return running_sum<uint64_t, uint64_t>;
    case DType::f32: return running_sum<float, double>;
    case DType::f64: return running_sum<double, double>;
    default: return nullptr;
  }
}

Dot find_dot(DType type) {
  switch (type) {
    case DType::i32: return Product<uint32_t>::run;
    case DType::f32: return Product<float>::run;
    case DType::f64: return Product<double>::run;
    default: return nullptr;
  }
}

constexpr Lanes kLanes{
    find_kernel,
    find_with_scalar,
    find_fold,
    find_scan,
    find_dot,
    find_chain,
    find_round,
    [](DType type) { return find_codec(type).decode; },
    [](DType type) { return find_codec(type).encode; },
    [](const void* in, int width, int64_t count, int64_t* out) {
      if (width == 4) bounds_of(static_cast<const int32_t*>(in), count, out);
      else bounds_of(static_cast<const int64_t*>(in), count, out);
    },
    {copy<1>, copy<2>, copy<4>, copy<8>, copy<16>},
};

}  // namespace
}  // namespace tw
