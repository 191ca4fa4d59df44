// CUDA's libdevice. Most float32 functions are computed as doubles and rounded once.
#include <bit>
#include <cfenv>
#include <climits>
#include <string>
#include <unordered_map>

#include "lanes/arithmetic.h"
#include "lanes/libdevice_special.h"

namespace tw {
namespace {

using Table = std::unordered_map<std::string, Kernel>;

template <class T>
using Single = std::conditional_t<std::is_same_v<T, double>, float, T>;

// A function of doubles and integers, and the same for float32.
template <class Out, class... In>
struct Signature {
  template <Out (*function)(In...)>
  static Single<Out> single(Single<In>... in) {
    return function(in...);
  }
  template <Out (*function)(In...)>
  static double reciprocal(In... in) {
    return 1 / function(in...);
  }
  template <Out (*function)(In...)>
  static void add(Table& table, const std::string& name) {
    table[name] = each<function>;
    table[name + "f"] = each<single<function>>;
  }
};

using Unary = Signature<double, double>;
using Binary = Signature<double, double, double>;
using Ternary = Signature<double, double, double, double>;
using Quaternary = Signature<double, double, double, double, double>;
using Scaling = Signature<double, double, int32_t>;
using Ordered = Signature<double, int32_t, double>;
using Property = Signature<int32_t, double>;

double power(double x, int32_t n) { return std::pow(x, n); }
double bessel_j(int32_t n, double x) { return n < 0 ? NAN : jn(n, x); }
double bessel_y(int32_t n, double x) { return n < 0 ? NAN : yn(n, x); }
int32_t exponent(double x) { return std::isnan(x) || x == 0 ? INT_MIN : std::ilogb(x); }
int32_t is_nan(double x) { return std::isnan(x); }
int32_t is_infinite(double x) { return std::isinf(x); }
int32_t is_finite(double x) { return std::isfinite(x); }
int32_t is_negative(double x) { return std::signbit(x); }
float next_float(float x, float y) { return std::nextafter(x, y); }
// Unlike `pow`, it has no answer for a negative base.
float fast_power(float x, float y) { return std::exp2(y * std::log2(double(x))); }
float saturate(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

void add_math(Table& t) {
  Unary::add<acos>(t, "acos");
  Unary::add<acosh>(t, "acosh");
  Unary::add<asin>(t, "asin");
  Unary::add<asinh>(t, "asinh");
  Unary::add<atan>(t, "atan");
  Unary::add<atanh>(t, "atanh");
  Unary::add<cbrt>(t, "cbrt");
  Unary::add<cosh>(t, "cosh");
  Unary::add<cos_pi>(t, "cospi");
  Unary::add<bessel_i<0>>(t, "cyl_bessel_i0");
  Unary::add<bessel_i<1>>(t, "cyl_bessel_i1");
  Unary::add<erfc>(t, "erfc");
  Unary::add<erfc_inverse>(t, "erfcinv");
  Unary::add<erfc_scaled>(t, "erfcx");
  Unary::add<erf_inverse>(t, "erfinv");
  Unary::add<power_of_ten>(t, "exp10");
  Unary::add<expm1>(t, "expm1");
  Unary::add<j0>(t, "j0");
  Unary::add<j1>(t, "j1");
  Unary::add<log_gamma>(t, "lgamma");
  Unary::add<log10>(t, "log10");
  Unary::add<log1p>(t, "log1p");
  Unary::add<logb>(t, "logb");
  Unary::add<rint>(t, "nearbyint");
  Unary::add<normal_cdf>(t, "normcdf");
  Unary::add<normal_cdf_inverse>(t, "normcdfinv");
  Unary::add<Unary::reciprocal<cbrt>>(t, "rcbrt");
  Unary::add<rint>(t, "rint");
  Unary::add<round>(t, "round");
  Unary::add<sinh>(t, "sinh");
  Unary::add<sin_pi>(t, "sinpi");
  Unary::add<tan>(t, "tan");
  Unary::add<tgamma>(t, "tgamma");
  Unary::add<trunc>(t, "trunc");
  Unary::add<y0>(t, "y0");
  Unary::add<y1>(t, "y1");
  Binary::add<atan2>(t, "atan2");
  Binary::add<copysign>(t, "copysign");
  Binary::add<fdim>(t, "fdim");
  Binary::add<hypot>(t, "hypot");
  Binary::add<pow>(t, "pow");
  Binary::add<remainder>(t, "remainder");
  Binary::add<Binary::reciprocal<hypot>>(t, "rhypot");
  Ternary::add<norm3>(t, "norm3d");
  Ternary::add<Ternary::reciprocal<norm3>>(t, "rnorm3d");
  Quaternary::add<norm4>(t, "norm4d");
  Quaternary::add<Quaternary::reciprocal<norm4>>(t, "rnorm4d");
  Scaling::add<ldexp>(t, "ldexp");
  Scaling::add<ldexp>(t, "scalbn");
  Scaling::add<power>(t, "powi");
  Ordered::add<bessel_j>(t, "jn");
  Ordered::add<bessel_y>(t, "yn");
  Property::add<exponent>(t, "ilogb");
  t["isnand"] = each<is_nan>;
  t["isnanf"] = each<Property::single<is_nan>>;
  t["isinfd"] = each<is_infinite>;
  t["isinff"] = each<Property::single<is_infinite>>;
  t["isfinited"] = each<is_finite>;
  t["finitef"] = each<Property::single<is_finite>>;
  t["signbitd"] = each<is_negative>;
  t["signbitf"] = each<Property::single<is_negative>>;
  t["nextafter"] = each<static_cast<double (*)(double, double)>(nextafter)>;
  t["nextafterf"] = each<next_float>;
  t["fast_powf"] = each<fast_power>;
  t["saturatef"] = each<saturate>;
}

// The functions that the language has too share its vector loops.
void add_vector_loops(Table& t) {
  auto share = [&](const std::string& name, const char* loop) {
    t[name] = lanes().kernel(loop, DType::f64);
    t[name + "f"] = lanes().kernel(loop, DType::f32);
  };
  for (const char* name : {"ceil", "cos", "erf", "exp", "exp2", "fabs", "floor", "fma", "log",
                           "log2", "rsqrt", "sin", "sqrt", "tanh"})
    share(name, name);
  for (const char* name : {"fmin", "fmax"}) share(name, name);
  share("fmod", "frem");
  for (const std::string name :
       {"cos", "exp", "exp10", "log", "log10", "log2", "sin", "tan", "tanh"})
    t["fast_" + name + "f"] = t.at(name + "f");
  t["fast_fdividef"] = lanes().kernel("fdiv", DType::f32);
  t["abs"] = lanes().kernel("abs", DType::i32);
  t["llabs"] = lanes().kernel("abs", DType::i64);
  t["umulhi"] = lanes().kernel("mulhi", DType::i32);
  t["umul64hi"] = lanes().kernel("mulhi", DType::i64);
}

template <int mode, Kernel kernel>
void in_mode(void* out, const void* const* in, int64_t count) {
  // The compiler assumes one rounding mode, so it must not see the arithmetic from here.
  const volatile Kernel opaque = kernel;
  std::fesetround(mode);
  opaque(out, in, count);
  std::fesetround(FE_TONEAREST);
}

template <auto function>
void add_modes(Table& t, const std::string& name) {
  t[name + "_rn"] = each<function>;
  t[name + "_rz"] = in_mode<FE_TOWARDZERO, each<function>>;
  t[name + "_rd"] = in_mode<FE_DOWNWARD, each<function>>;
  t[name + "_ru"] = in_mode<FE_UPWARD, each<function>>;
}

template <class T>
struct Rounded {
  static T reciprocal(T x) { return 1 / x; }
  static T root(T x) { return std::sqrt(x); }
  static T fused(T a, T b, T c) { return std::fma(a, b, c); }

  // A long double holds any integer, so only the last step rounds.
  template <class From>
  static T from_integer(From x) {
    const volatile long double exact = x;
    return exact;
  }
  template <class To, double (*to_whole)(double)>
  static To to_integer(T x) {
    return Float<T>::template to_integer<To>(to_whole(x));
  }

  template <class I>
  static void add_conversions(Table& t, const std::string& name, const std::string& integer) {
    add_modes<from_integer<I>>(t, integer + "2" + name);
    t[name + "2" + integer + "_rn"] = each<to_integer<I, rint>>;
    t[name + "2" + integer + "_rz"] = each<to_integer<I, trunc>>;
    t[name + "2" + integer + "_rd"] = each<to_integer<I, floor>>;
    t[name + "2" + integer + "_ru"] = each<to_integer<I, ceil>>;
  }

  static void add(Table& t, const std::string& name, const std::string& suffix) {
    const std::string prefix = name.substr(0, 1);
    add_modes<Float<T>::add>(t, prefix + "add");
    add_modes<Float<T>::sub>(t, prefix + "sub");
    add_modes<Float<T>::mul>(t, prefix + "mul");
    add_modes<Float<T>::div>(t, prefix + "div");
    add_modes<reciprocal>(t, prefix + "rcp");
    add_modes<root>(t, prefix + "sqrt");
    add_modes<fused>(t, "fma" + suffix);
    add_conversions<int32_t>(t, name, "int");
    add_conversions<uint32_t>(t, name, "uint");
    add_conversions<int64_t>(t, name, "ll");
    add_conversions<uint64_t>(t, name, "ull");
    t["llrint" + suffix] = each<to_integer<int64_t, rint>>;
    t["llround" + suffix] = each<to_integer<int64_t, round>>;
  }
};

void add_roundings(Table& t) {
  Rounded<float>::add(t, "float", "f");
  Rounded<double>::add(t, "double", "");
  add_modes<cast<double, float>>(t, "double2float");
  t["frsqrt_rn"] = each<Unary::single<Unary::reciprocal<sqrt>>>;
}

template <class U>
struct Bits {
  static int32_t leading_zeros(U x) { return std::countl_zero(x); }
  static int32_t first_set(U x) { return x ? std::countr_zero(x) + 1 : 0; }
  static int32_t ones(U x) { return std::popcount(x); }
  static U reversed(U x) {
    U out = 0;
    for (size_t bit = 0; bit < 8 * sizeof(U); bit++) out = out << 1 | (x >> bit & 1);
    return out;
  }
  static void add(Table& t, const std::string& suffix) {
    t["clz" + suffix] = each<leading_zeros>;
    t["ffs" + suffix] = each<first_set>;
    t["popc" + suffix] = each<ones>;
    t["brev" + suffix] = each<reversed>;
  }
};

template <class T>
struct Word {
  static T mean_down(T a, T b) { return (int64_t(a) + b) >> 1; }
  static T mean_up(T a, T b) { return (int64_t(a) + b + 1) >> 1; }
  static T low_24(T a) { return T(uint32_t(a) << 8) >> 8; }
  static T product_24(T a, T b) { return uint32_t(low_24(a)) * low_24(b); }
  static T add_distance(T a, T b, uint32_t c) { return c + std::abs(int64_t(a) - b); }
  static void add(Table& t, const std::string& prefix) {
    t[prefix + "hadd"] = each<mean_down>;
    t[prefix + "rhadd"] = each<mean_up>;
    t[prefix + "mul24"] = each<product_24>;
    t[prefix + "sad"] = each<add_distance>;
  }
};

template <class T>
T high_product(T a, T b) {
  return Wide(a) * b >> 8 * sizeof(T);
}

// PTX's `prmt`: each nibble picks one of eight bytes, and its top bit asks for that byte's sign.
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const int8_t byte = (uint64_t(high) << 32 | low) >> 8 * (selector & 7);
    out |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return out;
}

uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return permute_bytes(low, high, selector & 0x7777);
}

uint32_t high_word(uint64_t x) { return x >> 32; }
uint64_t join_words(uint32_t high, uint32_t low) { return uint64_t(high) << 32 | low; }

// Reads and writes only the high word of a double.
uint64_t coarse_reciprocal(uint64_t x) {
  return as_bits<uint64_t>(1 / as_bits<double>(x >> 32 << 32)) >> 32 << 32;
}

void add_integers(Table& t) {
  Bits<uint32_t>::add(t, "");
  Bits<uint64_t>::add(t, "ll");
  Word<int32_t>::add(t, "");
  Word<uint32_t>::add(t, "u");
  t["mulhi"] = each<high_product<int32_t>>;
  t["mul64hi"] = each<high_product<int64_t>>;
  t["byte_perm"] = each<pick_bytes>;
  t["prmt"] = each<permute_bytes>;  // not of libdevice: inline PTX uses it
  for (const char* name : {"float_as_int", "float_as_uint", "int_as_float", "uint_as_float"})
    t[name] = each<cast<uint32_t, uint32_t>>;
  t["double_as_longlong"] = t["longlong_as_double"] = each<cast<uint64_t, uint64_t>>;
  t["double2loint"] = each<cast<uint64_t, uint32_t>>;
  t["double2hiint"] = each<high_word>;
  t["hiloint2double"] = each<join_words>;
  t["rcp64h"] = each<coarse_reciprocal>;
}

Table all_symbols() {
  Table table;
  for (const auto add : {add_math, add_vector_loops, add_roundings, add_integers}) add(table);
  return table;
}

}  // namespace

Kernel find_libdevice(const char* symbol) {
  constexpr std::string_view kPrefix = "__nv_";
  if (!std::string_view(symbol).starts_with(kPrefix)) return nullptr;
  static const Table table = all_symbols();
  const auto found = table.find(symbol + kPrefix.size());
  return found == table.end() ? nullptr : found->second;
}

}  // namespace tw
