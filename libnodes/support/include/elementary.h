// exp, erf and tanh of a float, to two units in the last place. They have no branches and call nothing, so compilers
// vectorize the loops around them, which they do not with the C library's. The polynomials are minimax fits.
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

}  // namespace shoal::elementary
