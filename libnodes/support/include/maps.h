// What the tasklets of the `maps` expansion use. They work on elements, and on the vectors that Vectorization makes.
#pragma once

#include <algorithm>

#include "primitives.h"

namespace shoal {

// Neighbouring elements at any address. DaCe's own vectors must be aligned, which few rows and windows are.
template <class T, unsigned count> struct Vector {
  T values[count];
  SHOAL_INLINE T& operator[](int lane) { return values[lane]; }
  SHOAL_INLINE const T& operator[](int lane) const { return values[lane]; }

  // DaCe's resolutions from a vector to one element take its own type.
  template <class Own> requires(sizeof(Own) == sizeof(values)) SHOAL_INLINE operator Own() const {
    Own own;
    for (unsigned n = 0; n < count; ++n) reinterpret_cast<T*>(&own)[n] = values[n];
    return own;
  }
};

template <class T> constexpr int lanes_in = 1;
template <class T, unsigned count> constexpr int lanes_in<Vector<T, count>> = count;

template <class... T> constexpr int lane_count = std::max({lanes_in<std::remove_cvref_t<T>>...});

// A single element stands for all lanes.
template <class T> SHOAL_INLINE auto& lane(T& x, int n) {
  if constexpr (lane_count<T> > 1) return x[n];
  else return x;
}

// Whether an earlier lane has written where this one does.
template <class T> SHOAL_INLINE bool is_taken(const T&, int n) { return lane_count<T> == 1 && n > 0; }

#define SHOAL_BY_LANE(function, primitive)                                                            \
  template <class A, class B> requires(shoal::lane_count<A, B> > 1)                                   \
  SHOAL_INLINE auto function(const A& a, const B& b) {                                                \
    std::conditional_t<(shoal::lane_count<A> > 1), A, B> result;                                      \
    using T = std::remove_cvref_t<decltype(result[0])>;                                               \
    for (int n = 0; n < shoal::lane_count<A, B>; ++n)                                                 \
      result[n] = shoal::op::primitive<T>(shoal::lane(a, n), shoal::lane(b, n));                      \
    return result;                                                                                    \
  }
SHOAL_BY_LANE(operator+, add) SHOAL_BY_LANE(operator-, sub) SHOAL_BY_LANE(operator*, mul) SHOAL_BY_LANE(operator/, div)

}  // namespace shoal

// Conflict resolutions are Python expressions, which cannot name a namespace.
template <class T> SHOAL_INLINE T shoal_max(const T& a, const T& b) requires(shoal::lane_count<T> == 1) { return shoal::op::max(a, b); }
template <class T> SHOAL_INLINE T shoal_min(const T& a, const T& b) requires(shoal::lane_count<T> == 1) { return shoal::op::min(a, b); }
SHOAL_BY_LANE(shoal_max, max) SHOAL_BY_LANE(shoal_min, min)
#undef SHOAL_BY_LANE

namespace dace {

template <class T, unsigned count> using unaligned_vec = shoal::Vector<T, count>;

#ifdef __DACE_REDUCTION_H
// No instruction swaps a vector, so each lane is resolved atomically by itself.
template <class T, unsigned count> struct wcr_custom<shoal::Vector<T, count>> {
  using Vector = shoal::Vector<T, count>;

  template <class Resolve> static DACE_HDFI void reduce(Resolve resolve, Vector* target, const Vector& value) {
    *target = resolve(*target, value);
  }
  template <class Resolve> static DACE_HDFI void reduce_atomic(Resolve resolve, Vector* target, const Vector& value) {
    for (unsigned n = 0; n < count; ++n) {
      const auto one = [&](const T& a, const T& b) { Vector x{}, y{}; x[0] = a, y[0] = b; return resolve(x, y)[0]; };
      wcr_custom<T>::reduce_atomic(one, &(*target)[n], value[n]);
    }
  }
};

template <ReductionType kind, class T, unsigned count> struct wcr_fixed<kind, shoal::Vector<T, count>, void> {
  using Vector = shoal::Vector<T, count>;

  static DACE_HDFI void reduce(Vector* target, const Vector& value) {
#pragma omp simd
    for (unsigned n = 0; n < count; ++n) wcr_fixed<kind, T>::reduce(&(*target)[n], value[n]);
  }
  static DACE_HDFI void reduce_atomic(Vector* target, const Vector& value) {
    for (unsigned n = 0; n < count; ++n) wcr_fixed<kind, T>::reduce_atomic(&(*target)[n], value[n]);
  }
};
#endif

}  // namespace dace

// Generated code that says dace::vec gets the type above.
#define vec unaligned_vec
