// exp, erf and tanh of a float, and exp and log of a double, to two units in the last place. They have no branches and
// call nothing, so compilers vectorize the loops around them, which they do not with the C library's. The polynomials
// are minimax fits for floats, and Taylor series for doubles.
#pragma once

#include <cmath>
#include <cstdint>

#define SHOAL_ELEMENTARY inline __attribute__((always_inline)) float

namespace shoal::elementary {

// The coefficients start with that of the highest power.
template <class... Rest> SHOAL_ELEMENTARY polynomial(float x, float sum, Rest... rest) {
  return ((sum = sum * x + rest), ...);
}

// exp(x) is the result times 2^power.
SHOAL_ELEMENTARY split_exp(float x, int32_t& power) {
  constexpr float rounder = 12582912.f;  // 1.5 * 2^23, so that the low bits of a sum with it are an integer
  power = __builtin_bit_cast(uint32_t, x * 1.44269504f + rounder) - __builtin_bit_cast(uint32_t, rounder);
  const float n = power, r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  return polynomial(r, 1.38145674e-3f, 8.368738e-3f, 0.041668389f, 0.166665211f, 0.49999994f, 1.f, 1.f);
}

SHOAL_ELEMENTARY two_to_the(uint32_t power) { return __builtin_bit_cast(float, (power + 127) << 23); }

SHOAL_ELEMENTARY masked(float x, uint32_t bits) { return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x) & bits); }

// Only where the result is a normal number.
SHOAL_ELEMENTARY normal_exp(float x) {
  int32_t power;
  const float series = split_exp(x, power);
  return series * two_to_the(power);
}

SHOAL_ELEMENTARY exp(float x) {
  // Some processors are slow to underflow, and masks are full of arguments that would. They are replaced by zero.
  const uint32_t kept = -uint32_t(!(x < -104.f));
  int32_t power;
  const float series = split_exp(masked(x > 89.f ? 89.f : x, kept), power);
  return masked(series * two_to_the(power >> 1) * two_to_the(power - (power >> 1)), kept);
}

SHOAL_ELEMENTARY erf(float x) {
  const float size = std::fabs(x) > 4.f ? 4.f : std::fabs(x);
  const float near = size + size * polynomial(size * size, 7.85379816e-5f, -8.01017566e-4f, 5.18832589e-3f, -0.026853811f,
                                              0.112835854f, -0.37612626f, 0.128379166f);
  const float log_of_rest = polynomial(size - 1, 1.85575729e-4f, -1.82617048e-3f, 9.89090279e-3f, -0.041500695f,
                                       -0.84311831f, -2.6389668f, -1.84960556f);
  return std::copysign(size < 1 ? near : 1 - normal_exp(log_of_rest), x);
}

SHOAL_ELEMENTARY tanh(float x) {
  const float size = std::fabs(x) > 10.f ? 10.f : std::fabs(x), square = size * size;
  const float near = size + size * square * polynomial(square, -5.89510752e-3f, 0.020795932f, -0.0537838191f,
                                                       0.133319244f, -0.333332986f);
  return std::copysign(size < .6f ? near : 1 - 2 / (normal_exp(2 * size) + 1), x);
}

#define SHOAL_ELEMENTARY_DOUBLE inline __attribute__((always_inline)) double

template <class... Rest> SHOAL_ELEMENTARY_DOUBLE series(double x, double sum, Rest... rest) {
  return ((sum = sum * x + rest), ...);
}

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
// The low bits of a sum with it are an integer.
constexpr double rounder = 0x1.8p52;

SHOAL_ELEMENTARY_DOUBLE power_of_two(double n) {
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, n + (rounder + 1023)) << 52);
}

SHOAL_ELEMENTARY_DOUBLE exp(double given) {
  const double x = given > 710. ? 710. : given < -746. ? -746. : given;
  const double n = (x * 1.4426950408889634 + rounder) - rounder, r = (x - n * ln2_high) - n * ln2_low;
  const double rest = series(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
                             1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2);
  const double half = (n * 0.5 + rounder) - rounder;
  return (1. + (r + r * r * rest)) * power_of_two(half) * power_of_two(n - half);
}

SHOAL_ELEMENTARY_DOUBLE log(double x) {
  // x is 2^n (1 + f), with 1 + f between the roots of 1/2 and 2.
  const bool is_subnormal = x < 0x1p-1022;
  constexpr uint64_t root = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000, fraction = (uint64_t(1) << 52) - 1;
  const uint64_t bits = __builtin_bit_cast(uint64_t, x * (is_subnormal ? 0x1p54 : 1.)) + (one - root);
  const double biased = __builtin_bit_cast(double, bits >> 52 | __builtin_bit_cast(uint64_t, 0x1p52)) - 0x1p52;
  const double n = biased - (is_subnormal ? 1077. : 1023.), f = __builtin_bit_cast(double, (bits & fraction) + root) - 1.;
  // log(1 + f) is 2 atanh(s), and 2 s is f - s f.
  const double s = f / (2. + f), z = s * s;
  const double rest = z * series(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3);
  const double found = n * ln2_high + (f - (s * (f - rest) - n * ln2_low));
  const double special = x == 0. ? -INFINITY : x < 0. ? NAN : x;
  return (x > 0.) & (x < INFINITY) ? found : special;
}

}  // namespace shoal::elementary
