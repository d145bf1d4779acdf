// The routines of routines.h for long rows on a GPU. All threads of a block share one row.
#pragma once

#include "routines.h"

namespace shoal {
namespace team {

using routine::Fold;

// As in libnodes/nodes/routine.py.
constexpr int threads = 512;

// Each thread's `value`, folded after those of the threads before it. They stay until the next scan starts.
template <class T, class Combine> __device__ const T* scan(T value, Combine combine) {
  __shared__ T values[threads];
  const int own = threadIdx.x;
  __syncthreads();
  values[own] = value;
  for (int gap = 1; gap < threads; gap *= 2) {
    __syncthreads();
    if (own >= gap) value = combine(values[own - gap], value);
    __syncthreads();
    values[own] = value;
  }
  __syncthreads();
  return values;
}

// Calls `take(i, n)` for the nth i from `first` to `stop` that `suits`, and gives their number.
template <int each, class Suits, class Take> __device__ int number_those(int64_t first, int64_t stop, Suits suits, Take take) {
  const int64_t start = first + threadIdx.x * each;
  unsigned chosen = 0;
  for (int j = 0; j < each; ++j) chosen |= unsigned(start + j < stop && suits(start + j)) << j;
  if (!__syncthreads_or(chosen)) return 0;
  const int* counts = scan<int>(__popc(chosen), [](int a, int b) { return a + b; });
  for (int j = 0, n = counts[threadIdx.x] - __popc(chosen); j < each; ++j)
    if (chosen >> j & 1) take(start + j, n++);
  return counts[threads - 1];
}

template <Fold fold, class T> __device__ void accumulate(int64_t row, int64_t length, int64_t inner, const T* x, T* y) {
  using Total = routine::Wide<T>;
  constexpr int each = 8;
  const auto combine = [](Total a, Total b) { return routine::combine<fold>(a, b); };
  const int64_t origin = row / inner * length * inner + row % inner;
  Total carried = 0;
  for (int64_t first = 0; first < length; first += threads * each) {
    const int64_t start = first + threadIdx.x * each;
    Total own[each];
    for (int j = 0; j < each; ++j) {  // What lies past the end reaches no result.
      own[j] = routine::wide(x[origin + op::min(start + j, length - 1) * inner]);
      if (j > 0 || (threadIdx.x == 0 && first > 0)) own[j] = combine(j ? own[j - 1] : carried, own[j]);
    }
    const Total* totals = scan(own[each - 1], combine);
    for (int j = 0; j < each; ++j)
      if (start + j < length) y[origin + (start + j) * inner] = op::cast<T>(threadIdx.x ? combine(totals[threadIdx.x - 1], own[j]) : own[j]);
    carried = totals[threads - 1];
  }
}

template <Fold> __device__ void compact(int64_t, int64_t length, const bool* flags, int64_t* y) {
  constexpr int each = 32;
  int64_t count = 0;
  for (int64_t first = 0; first < length; first += threads * each)
    count += number_those<each>(first, length, [&](int64_t i) { return flags[i]; }, [&](int64_t i, int n) { y[1 + count + n] = i; });
  if (threadIdx.x == 0) y[0] = count;
}

// A block of updates at a time. The first thread with an offset folds in all that have it, in their order.
template <Fold fold, class T> __device__ void scatter(int64_t row, int64_t count, const int64_t* offsets, const T* updates, T* y) {
  __shared__ int64_t places[threads];
  const int own = threadIdx.x;
  for (int64_t first = row * count, stop = first + count; first < stop; first += threads) {
    const int held = op::min<int64_t>(threads, stop - first);
    __syncthreads();
    if (own < held) places[own] = offsets[first + own];
    __syncthreads();
    if (own >= held) continue;
    const int64_t place = places[own];
    int earliest = own, latest = own;
    for (int n = 0; n < held; ++n)
      if (places[n] == place) earliest = op::min(earliest, n), latest = n;
    if (earliest < own) continue;
    T total = y[place];
    for (int n = own; n <= latest; ++n)
      if (places[n] == place) total = op::cast<T>(routine::combine<fold>(routine::wide(total), routine::wide(updates[first + n])));
    y[place] = total;
  }
}

// Batcher's bitonic network, in the form whose comparisons all point one way, so that it takes any length.
template <class Order> __device__ void sort_in_place(int64_t* items, int64_t count, Order is_before) {
  __syncthreads();
  for (int64_t half = 1; half < count; half *= 2)
    for (int64_t gap = half; gap > 0; gap /= 2) {
      for (int64_t pair = threadIdx.x, i; (i = 2 * pair - (pair & (gap - 1))) < count; pair += threads)
        if (const int64_t j = i ^ (gap == half ? 2 * gap - 1 : gap); j < count)
          if (const int64_t a = items[i], b = items[j]; is_before(b, a)) items[i] = b, items[j] = a;
      __syncthreads();
    }
}

// How many of the sorted `items` come before `item`.
template <class Order> __device__ int64_t place_of(int64_t item, const int64_t* items, int64_t count, Order is_before) {
  int64_t low = 0;
  while (low < count)
    if (const int64_t middle = (low + count) / 2; is_before(items[middle], item)) low = middle + 1;
    else count = middle;
  return low;
}

// y stays sorted. The keys that come before its last gather in shared memory, and are merged in when that fills up.
template <Fold, class T>
__device__ void sort(int64_t row, int64_t length, int64_t width, int64_t count, int64_t descending, const T* x, int64_t* y) {
  constexpr int each = 4, room = 2 * each * threads;
  __shared__ int64_t waiting[room];
  if (count == 0) return;
  const routine::Order<T> is_before{x + row * length * width, width, bool(descending)};
  y += row * count;
  for (int64_t i = threadIdx.x; i < count; i += threads) y[i] = i;
  sort_in_place(y, count, is_before);
  int held = 0;
  for (int64_t first = count; first < length; first += each * threads) {
    const int64_t last = y[count - 1];
    held += number_those<each>(first, length, [&](int64_t i) { return is_before(i, last); }, [&](int64_t i, int n) { waiting[held + n] = i; });
    if (held == 0 || (held < op::min<int64_t>(count, room / 2) && first + each * threads < length)) continue;
    sort_in_place(waiting, held, is_before);
    int64_t places[room / threads];
    for (int j = 0, n = threadIdx.x; j < room / threads; ++j, n += threads)
      places[j] = n < held ? n + place_of(waiting[n], y, count, is_before) : count;
    for (int64_t end = count; end > 0; end -= threads) {  // from the back, since items only move that way
      const int64_t at = end - 1 - threadIdx.x, item = at < 0 ? 0 : y[at];
      const int64_t to = at < 0 ? count : at + place_of(item, waiting, held, is_before);
      __syncthreads();
      if (to < count) y[to] = item;
    }
    for (int j = 0; j < room / threads; ++j)
      if (places[j] < count) y[places[j]] = waiting[threadIdx.x + j * threads];
    held = 0;
    __syncthreads();
  }
}

// The candidates are sorted in y, where the kept ones overwrite them. A block of them at a time is checked against those.
template <Fold>
__device__ void choose_boxes(int64_t row, int64_t length, int64_t classes, const float* scores, const float* boxes,
                             const int64_t* most, const float* threshold, int64_t* y) {
  __shared__ int winner;
  scores += row * length, y += row * (length + 1), boxes += row / classes * length * 4;
  int64_t candidates = 0, count = 0;
  for (int64_t first = 0; first < length; first += 8 * threads)
    candidates += number_those<8>(first, length, [&](int64_t i) { return !op::is_nan(scores[i]); },
                                  [&](int64_t i, int n) { y[candidates + n] = routine::ranked(scores[i], i); });
  sort_in_place(y, candidates, [](int64_t a, int64_t b) { return a > b; });
  for (int64_t first = 0; first < candidates && count < *most; first += threads) {
    bool is_clear = first + threadIdx.x < candidates;
    const int64_t own = is_clear ? routine::unranked(y[first + threadIdx.x]) : 0;
    for (int64_t checked = 0; count < *most; ++count) {
      for (; is_clear && checked < count; ++checked) is_clear = !routine::overlap(boxes + 4 * own, boxes + 4 * y[checked], *threshold);
      if (threadIdx.x == 0) winner = threads;
      if (!__syncthreads_or(is_clear)) break;
      if (is_clear) atomicMin(&winner, int(threadIdx.x));
      __syncthreads();
      if (winner == threadIdx.x) y[count] = own, is_clear = false;
      __syncthreads();
    }
  }
  if (threadIdx.x == 0) y[length] = count;
}

}  // namespace team
}  // namespace shoal
