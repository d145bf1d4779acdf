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

// exp(x) * 2^shift, where that is a normal number.
SHOAL_ELEMENTARY shifted_exp(float x, int32_t shift = 0) {
  constexpr float rounder = 12582912.f;  // 1.5 * 2^23, so that the low bits of a sum with it are an integer
  const uint32_t bits = __builtin_bit_cast(uint32_t, x * 1.44269504f + rounder) - __builtin_bit_cast(uint32_t, rounder);
  const float n = int32_t(bits), r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  const float series = polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f);
  return series * __builtin_bit_cast(float, (bits + shift + 127) << 23);
}

SHOAL_ELEMENTARY exp(float x) {
  // Some processors are slow to underflow, and masks are full of such arguments.
  const float scale = x < -104.f ? 0.f : x < 0 ? 0x1p-32f : 0x1p32f;
  return shifted_exp(x < -104.f ? -1.f : x > 89.f ? 89.f : x, x < 0 ? 32 : -32) * scale;
}

SHOAL_ELEMENTARY erf(float x) {
  const float size = std::fabs(x) > 4.f ? 4.f : std::fabs(x);
  const float near = size + size * polynomial(size * size, 7.85379816e-5f, -8.01017566e-4f, 5.18832589e-3f, -0.026853811f,
                                              0.112835854f, -0.37612626f, 0.128379166f);
  const float log_of_rest = polynomial(size - 1, 1.85575729e-4f, -1.82617048e-3f, 9.89090279e-3f, -0.041500695f,
                                       -0.84311831f, -2.6389668f, -1.84960556f);
  return std::copysign(size < 1 ? near : 1 - shifted_exp(log_of_rest), x);
}

SHOAL_ELEMENTARY tanh(float x) {
  const float size = std::fabs(x) > 10.f ? 10.f : std::fabs(x), square = size * size;
  const float near = size + size * square * polynomial(square, -5.89510752e-3f, 0.020795932f, -0.0537838191f,
                                                       0.133319244f, -0.333332986f);
  return std::copysign(size < .6f ? near : 1 - 2 / (shifted_exp(2 * size) + 1), x);
}

}  // namespace shoal::elementary
