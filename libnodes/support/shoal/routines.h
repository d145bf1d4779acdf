// The routines of libnodes/routine.py, for the host and for GPUs.
//
// Each does the work of one `row`, which is independent of the others. Arrays are row-major, and indices held in them
// have been checked.
#pragma once

#include <cstring>

#include "primitives.h"

namespace shoal {
namespace routine {

enum class Fold { none, add, mul, max, min, log_add_exp };

template <class T> using Wide = std::conditional_t<op::is_half<T>, float, T>;

template <class T> SHOAL_INLINE Wide<T> wide(T x) { return op::cast<Wide<T>>(x); }

template <Fold fold, class T> SHOAL_INLINE T combine(T old, T next) {
  if constexpr (fold == Fold::none) return next;
  else if constexpr (fold == Fold::add) return op::add(old, next);
  else if constexpr (fold == Fold::mul) return op::mul(old, next);
  else if constexpr (fold == Fold::max) return op::max(old, next);
  else if constexpr (fold == Fold::min) return op::min(old, next);
  else {
    const T high = op::max(old, next);
    return op::is_inf(high) ? high : high + op::log1p(op::exp(op::min(old, next) - high));
  }
}

// Running results along the middle of (outer, length, inner). A row is one place in the other two.
template <Fold fold, class T>
SHOAL_INLINE void accumulate(int64_t row, int64_t length, int64_t inner, const T* x, T* y) {
  Wide<T> total = 0;
  for (int64_t i = 0, at = row / inner * length * inner + row % inner; i < length; ++i, at += inner) {
    total = i ? combine<fold>(total, wide(x[at])) : wide(x[at]);
    y[at] = op::cast<T>(total);
  }
}

// Folds the row's `count` updates into y, in order. No other row has any of its offsets.
template <Fold fold, class T>
SHOAL_INLINE void scatter(int64_t row, int64_t count, const int64_t* offsets, const T* updates, T* y) {
  for (int64_t i = row * count; i < (row + 1) * count; ++i)
    y[offsets[i]] = op::cast<T>(combine<fold>(wide(y[offsets[i]]), wide(updates[i])));
}

// The indices of the first `count` of the row's `length` keys in sorted order. A key is `width` numbers, of which NaN
// is the largest. Equal keys keep their order.
template <Fold, class T>
SHOAL_INLINE void sort(int64_t row, int64_t length, int64_t width, int64_t count, int64_t descending, const T* x,
                       int64_t* y) {
  x += row * length * width, y += row * count;
  const auto is_before = [&](int64_t i, int64_t j) {
    for (int64_t w = 0; w < width; ++w) {
      const Wide<T> a = wide(x[i * width + w]), b = wide(x[j * width + w]);
      if (a != b && !(op::is_nan(a) && op::is_nan(b))) return (a < b || op::is_nan(b)) != bool(descending);
    }
    return i < j;
  };
  // y is a heap with the last of the keys kept so far on top.
  const auto sink = [&](int64_t item, int64_t at, int64_t size) {
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
      child += child + 1 < size && is_before(y[child], y[child + 1]);
      if (!is_before(item, y[child])) break;
      y[at] = y[child];
    }
    y[at] = item;
  };
  if (count == 0) return;
  for (int64_t i = count - 1; i >= 0; --i) sink(i, i, count);
  for (int64_t i = count; i < length; ++i)
    if (is_before(i, y[0])) sink(i, 0, count);
  for (int64_t size = count - 1; size > 0; --size) {
    const int64_t last = y[0];
    sink(y[size], 0, size);
    y[size] = last;
  }
}

// The number of true flags, followed by their places.
template <Fold> SHOAL_INLINE void compact(int64_t, int64_t length, const bool* flags, int64_t* y) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i)
    if (flags[i]) y[++count] = i;
  y[0] = count;
}

// Eliminates within the row's matrix, until the product of its diagonal is its determinant.
template <Fold> SHOAL_INLINE void eliminate(int64_t row, int64_t n, double* y) {
  y += row * n * n;
  for (int64_t k = 0; k < n; ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < n; ++i)
      if (op::abs(y[i * n + k]) > op::abs(y[pivot * n + k]) || op::is_nan(y[i * n + k])) pivot = i;
    for (int64_t j = k; j < n && pivot != k; ++j) {
      const double moved = y[k * n + j];
      y[k * n + j] = y[pivot * n + j], y[pivot * n + j] = -moved;
    }
    for (int64_t i = k + 1; i < n && y[k * n + k] != 0; ++i) {
      const double factor = y[i * n + k] / y[k * n + k];
      for (int64_t j = k + 1; j < n; ++j) y[i * n + j] -= factor * y[k * n + j];
    }
  }
}

// Goes through the row's candidates, which end at the first -1, and keeps up to `most` that overlap none kept before by
// more than `threshold`. The rest of the row is -1. `classes` rows share their boxes: (low, low, high, high).
template <Fold>
SHOAL_INLINE void suppress(int64_t row, int64_t length, int64_t classes, const int64_t* candidates, const float* boxes,
                           const int64_t* most, const float* threshold, int64_t* y) {
  candidates += row * length, y += row * length, boxes += row / classes * length * 4;
  int64_t count = 0;
  for (int64_t i = 0; i < length && candidates[i] >= 0 && count < *most; ++i) {
    const float* a = boxes + 4 * candidates[i];
    bool is_clear = true;
    for (int64_t j = 0; j < count && is_clear; ++j) {
      const float* b = boxes + 4 * y[j];
      const float height = op::min(a[2], b[2]) - op::max(a[0], b[0]), width = op::min(a[3], b[3]) - op::max(a[1], b[1]);
      // Volatile, so that no product is fused into the sum: a ratio that equals the threshold must stay so.
      const volatile float shared = height * width, first = (a[2] - a[0]) * (a[3] - a[1]),
                           second = (b[2] - b[0]) * (b[3] - b[1]);
      is_clear = !(height > 0 && width > 0 && shared / (first + second - shared) > *threshold);
    }
    if (is_clear) y[count++] = candidates[i];
  }
  while (count < length) y[count++] = -1;
}

template <Fold, class From, class To> SHOAL_INLINE void reinterpret(int64_t row, const From* x, To* y) {
  static_assert(sizeof(From) == sizeof(To));
  if constexpr (std::is_same_v<To, bool>) y[row] = x[row] != From(0);
  else memcpy(static_cast<void*>(y + row), x + row, sizeof(To));
}

}  // namespace routine
}  // namespace shoal
