// The functions that sizes are made of (see libnodes/formulas/sizes.py), under the names that DaCe writes for them in map bounds,
// memlets, allocations and conditions. It must follow DaCe's own headers.
#pragma once

#include <concepts>

#include "primitives.h"

namespace shoal::sizes {

template <class... T> using Common = decltype((T() + ... + 0));

template <class A, class B> SHOAL_INLINE auto floor_div(const A& a, const B& b) {
  if constexpr (std::integral<A> && std::integral<B>) return op::floor_div<Common<A, B>>(a, b);
  else return py_floor(a, b);
}

template <class A, class B> SHOAL_INLINE auto ceil_div(const A& a, const B& b) {
  const auto below = floor_div(a, b);
  return below + (b != 0 && below * b != a);
}

template <class A, class B> SHOAL_INLINE auto floor_mod(const A& a, const B& b) {
  if constexpr (std::integral<A> && std::integral<B>) return op::floor_mod<Common<A, B>>(a, b);
  else return py_mod(a, b);
}

}  // namespace shoal::sizes

#define int_floor shoal::sizes::floor_div
#define int_ceil shoal::sizes::ceil_div
#define py_mod shoal::sizes::floor_mod

// These two are overloads, since CUB and DaCe's reductions use their names too.
#define SHOAL_EXTREME(Name, name)                                                              \
  template <typename U, typename... T> requires(std::integral<U> && ... && std::integral<T>)   \
  static SHOAL_INLINE auto Name(U first, T... others) {                                        \
    shoal::sizes::Common<U, T...> result = first;                                              \
    ((result = shoal::op::name<decltype(result)>(result, others)), ...);                       \
    return result;                                                                             \
  }
SHOAL_EXTREME(Min, min)
SHOAL_EXTREME(Max, max)
#undef SHOAL_EXTREME
