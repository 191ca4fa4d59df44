// The functions of libdevice that the C library lacks, in double precision.
#pragma once
#include <cmath>
#include <numbers>

namespace tw {
namespace {

using std::numbers::inv_sqrtpi, std::numbers::pi, std::numbers::sqrt2;

// Reducing the argument before it is multiplied by pi keeps the zeros exact.
double sin_pi(double x) {
  const double turn = std::remainder(x, 2.0), size = std::fabs(turn);
  if (size == 0 || size == 1) return std::copysign(0.0, x);
  return std::copysign(std::sin(pi * std::fmin(size, 1 - size)), turn);
}

double cos_pi(double x) { return std::sin(pi * (0.5 - std::fabs(std::remainder(x, 2.0)))); }

// The modified Bessel function of the first kind. Its series has no negative term to cancel.
template <int order>
double bessel_i(double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (double k = 1; std::isfinite(sum) && std::fabs(term) > 0x1p-60 * std::fabs(sum); k++)
    sum += term *= x * x / (4 * k * (k + order));
  return sum;
}

// exp(x^2) * erfc(x), by its asymptotic series where the factors would leave the range.
double erfc_scaled(double x) {
  if (x < -27) return INFINITY;
  if (x < 25) return std::exp(x * x) * (1 + std::fma(x, x, -(x * x))) * std::erfc(x);
  double term = 1, sum = 1;
  for (int k = 1; k < 10; k++) sum += term *= (0.5 - k) / (x * x);
  return sum * inv_sqrtpi / x;
}

// Newton's method doubles the correct digits with each step, and both uses start with one.
constexpr int kNewtonSteps = 7;

double erf_inverse_central(double y) {
  double x = y / (2 * inv_sqrtpi);
  for (int step = 0; step < kNewtonSteps; step++)
    x -= (std::erf(x) - y) * std::exp(x * x) / (2 * inv_sqrtpi);
  return x;
}

// Solves log erfc(x) = log y, which stays well conditioned far into the tail.
double erfc_inverse(double y) {
  if (y > 1) return -erfc_inverse(2 - y);
  if (y > 0.5) return erf_inverse_central(1 - y);
  if (y == 0) return INFINITY;
  const double target = std::log(y);
  double x = std::sqrt(-target);
  for (int step = 0; step < kNewtonSteps; step++) {
    const double scaled = erfc_scaled(x);
    x += (std::log(scaled) - x * x - target) * scaled / (2 * inv_sqrtpi);
  }
  return x;
}

double erf_inverse(double y) {
  const double size = std::fabs(y);
  return std::copysign(size < 0.5 ? erf_inverse_central(size) : erfc_inverse(1 - size), y);
}

// `lgamma` itself writes a global, and programs run on several threads.
double log_gamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}

double normal_cdf(double x) { return std::erfc(-x / sqrt2) / 2; }
double normal_cdf_inverse(double p) { return -sqrt2 * erfc_inverse(2 * p); }
double power_of_ten(double x) { return std::pow(10.0, x); }
double norm3(double a, double b, double c) { return std::hypot(std::hypot(a, b), c); }
double norm4(double a, double b, double c, double d) { return std::hypot(norm3(a, b, c), d); }

}  // namespace
}  // namespace tw
