// The other functions of a float, to one unit in the last place. Like those of elementary.h they vectorize. They are
// computed as doubles, in which the textbook's formulas lose nothing that a float could show.
#pragma once

#include "elementary.h"

namespace shoal::through_doubles {

using elementary::series;

// Below this, a function that is x + O(x^2) is x.
SHOAL_ELEMENTARY_DOUBLE unless_tiny(double x, double found) { return std::fabs(x) < 0x1p-26 ? x : found; }

SHOAL_ELEMENTARY log(float x) { return elementary::log(x); }
SHOAL_ELEMENTARY log2(float x) { return elementary::log(x) * M_LOG2E; }
SHOAL_ELEMENTARY log10(float x) { return elementary::log(x) * M_LOG10E; }
SHOAL_ELEMENTARY log1p(double x) { return unless_tiny(x, elementary::log(1 + x)); }
SHOAL_ELEMENTARY expm1(double x) { return unless_tiny(x, elementary::exp(x) - 1); }

SHOAL_ELEMENTARY sinh(double x) {
  const double power = elementary::exp(std::fabs(x));
  return unless_tiny(x, std::copysign(0.5 * (power - 1 / power), x));
}
SHOAL_ELEMENTARY cosh(double x) {
  const double power = elementary::exp(std::fabs(x));
  return 0.5 * (power + 1 / power);
}
SHOAL_ELEMENTARY asinh(double x) { return unless_tiny(x, std::copysign(elementary::log(std::fabs(x) + std::sqrt(x * x + 1)), x)); }
SHOAL_ELEMENTARY acosh(double x) { return elementary::log(x < 1 ? NAN : x + std::sqrt(x * x - 1)); }
SHOAL_ELEMENTARY atanh(double x) { return unless_tiny(x, 0.5 * elementary::log((1 + x) / (1 - x))); }

SHOAL_ELEMENTARY pow(float base, float exponent) {
  if (__builtin_constant_p(exponent) && (exponent == 1 || exponent == 2 || exponent == -1)) return std::pow(base, exponent);  // no call
  const double size = std::fabs(base), power = exponent, half = 0.5 * power;
  const double found = elementary::exp(((size == 1) & (power == power)) | (power == 0) ? 0 : power * elementary::log(size));
  const double if_whole = std::rint(half) == half ? found : std::copysign(found, double(base));
  return base == 1 ? 1 : std::rint(power) == power ? if_whole : (base < 0) & (size < INFINITY) ? NAN : found;
}

// The arc tangent of a ratio of numbers that are not negative. It is found near 0, pi / 4 or pi / 2.
SHOAL_ELEMENTARY_DOUBLE angle(double y, double x) {
  const bool is_flat = y <= x * 0.4142135623730950, is_steep = y > x * 2.414213562373095;
  const double z = (is_flat ? y : is_steep ? -x : y - x) / (is_flat ? x : is_steep ? y : y + x);
  const double rest = series(z * z, -1. / 19, 1. / 17, -1. / 15, 1. / 13, -1. / 11, 1. / 9, -1. / 7, 1. / 5, -1. / 3, 1.);
  return (is_flat ? 0 : is_steep ? M_PI_2 : M_PI_4) + z * rest;
}
SHOAL_ELEMENTARY atan(double x) { return std::copysign(angle(std::fabs(x), 1), x); }
SHOAL_ELEMENTARY asin(double x) { return std::copysign(angle(std::fabs(x), std::sqrt(1 - x * x)), x); }
SHOAL_ELEMENTARY acos(double x) { return 2 * angle(std::sqrt(1 - x), std::sqrt(1 + x)); }

// Any float as a number of right angles, and the sine and cosine of what is left.
struct Turn {
  double quarters = 0, rest = 0, sine, cosine;

  // 2 / pi comes in parts of 29 bits, whose products with a float are exact, and so is dropping whole turns from those.
  __attribute__((always_inline)) explicit Turn(double x) {
    for_each(x, 0x1.45f306dp-1, 0x1.9391054p-30, 0x1.4fe13abp-59, 0x1.d1f534dp-88, 0x1.b81b6c5p-117);
    const double r = (rest + x * 0x1.5993c40p-148 + x * 0x1.c820ff2p-175) * M_PI_2;
    sine = r * series(r * r, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.);
    cosine = series(r * r, -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -1. / 2, 1.);
  }

  template <class... Parts> __attribute__((always_inline)) void for_each(double x, Parts... parts) { (add(x * parts), ...); }

  __attribute__((always_inline)) void add(double term) {
    const double sum = rest + (term - 4 * std::rint(0.25 * term)), whole = std::rint(sum);
    quarters += whole, rest = sum - whole;
  }

  __attribute__((always_inline)) double sine_after(double more_quarters) const {
    const double all = quarters + more_quarters, left = all - 4 * std::rint(0.25 * all - 0.125);  // from -1 to 2
    return std::fabs(left) == 1 ? cosine * left : sine * (1 - left);
  }
};
SHOAL_ELEMENTARY sin(double x) { return unless_tiny(x, Turn(x).sine_after(0)); }
SHOAL_ELEMENTARY cos(double x) { return Turn(x).sine_after(1); }
SHOAL_ELEMENTARY tan(double x) {
  const Turn turn(x);
  return unless_tiny(x, turn.sine_after(0) / turn.sine_after(1));
}

}  // namespace shoal::through_doubles
