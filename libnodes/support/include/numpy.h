// NumPy's results for the operations of Python tasklets on which DaCe's own functions differ from it. They are in
// DaCe's namespace because a tasklet reaches that as `math`. See transforms/dace_faults/arithmetic.py.
#pragma once

#include "primitives.h"

namespace shoal::numpy {

// The type in which an operation is computed.
template <class T> using Widened = std::conditional_t<op::is_half<T>, float, T>;
template <class A, class B> using Common = decltype(Widened<A>() + Widened<B>());

// Not floor(a / b), whose quotient may round up to an integer: 1 // 0.1 is 9.
template <class T> SHOAL_INLINE T floor_divide(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (b == T(0)) return a / b;
    const T rest = std::fmod(a, b);
    return std::rint((a - rest) / b) - T(rest != T(0) && (rest < T(0)) != (b < T(0)));
  } else {
    return op::floor_div(a, b);
  }
}

// Python's own keep their first argument unless the second beats it.
template <class T> SHOAL_INLINE T builtin_max(T a, T b) { return b > a ? b : a; }
template <class T> SHOAL_INLINE T builtin_min(T a, T b) { return b < a ? b : a; }

}  // namespace shoal::numpy

namespace dace::math {

#define SHOAL_BINARY(name, function)                                                  \
  template <class A, class B> SHOAL_INLINE auto numpy_##name(const A& a, const B& b) { \
    using T = shoal::numpy::Common<A, B>;                                             \
    return function(shoal::op::cast<T>(a), shoal::op::cast<T>(b));                    \
  }
SHOAL_BINARY(floor_divide, shoal::numpy::floor_divide)
SHOAL_BINARY(remainder, shoal::op::floor_mod)
SHOAL_BINARY(power, shoal::op::pow)
SHOAL_BINARY(maximum, shoal::op::max)
SHOAL_BINARY(minimum, shoal::op::min)
SHOAL_BINARY(builtin_max, shoal::numpy::builtin_max)
SHOAL_BINARY(builtin_min, shoal::numpy::builtin_min)
#undef SHOAL_BINARY

template <class T> SHOAL_INLINE auto numpy_rint(const T& x) {
  return shoal::op::rint(shoal::op::cast<shoal::numpy::Widened<T>>(x));
}

}  // namespace dace::math
