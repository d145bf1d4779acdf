// The innermost loop of a float32 matrix product on the CPU, written with the compiler's vectors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#pragma GCC visibility push(hidden)
namespace shoal::tiled {

// A tile's sums, a row of weights and one more value must fit into the registers.
#if defined(__AVX512F__)
constexpr int lanes = 16, most_vectors = 4;
#elif defined(__AVX__)
constexpr int lanes = 8, most_vectors = 2;
#else
constexpr int lanes = 4, most_vectors = 2;
#endif
constexpr int most_rows = 6, panel = lanes * most_vectors;

using Vector = float __attribute__((vector_size(lanes * sizeof(float)), aligned(sizeof(float)), may_alias));

inline Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
inline const Vector& at(const float* address) { return *reinterpret_cast<const Vector*>(address); }

// Comparisons with NaN are false, so it passes through.
inline Vector clamp(Vector v, float low, float high) {
  v = v < low ? Vector{} + low : v;
  return v > high ? Vector{} + high : v;
}

// result = clamp(rows times weights + bias + addend). Each row is `runs` runs of `length` values, `gap` apart.
struct Tile {
  const float* rows[most_rows];
  int64_t runs, length, gap;
  const float* weights;  // a row of the tile's width for each value
  const float *bias, *addend;  // may be null; the addend lies like the result
  float* result;
  int64_t pitch;
  float low, high;
  const char* wanted;  // memory that will be needed soon, of which a line is fetched for each value
  int wanted_step;
};

template <int rows, int vectors> void multiply(const Tile& t) {
  Vector sums[rows][vectors];
#pragma GCC unroll 8
  for (int m = 0; m < rows; ++m)
#pragma GCC unroll 8
    for (int n = 0; n < vectors; ++n) {
      sums[m][n] = Vector{};
      __builtin_prefetch(t.result + m * t.pitch + n * lanes, 1, 2);
      if (t.addend) __builtin_prefetch(t.addend + m * t.pitch + n * lanes, 0, 2);
    }
  const float* weights = t.weights;
  const char* wanted = t.wanted;
  for (int64_t run = 0; run < t.runs; ++run)
    for (int64_t k = run * t.gap, end = k + t.length; k < end; ++k, weights += vectors * lanes, wanted += t.wanted_step) {
      __builtin_prefetch(wanted, 0, 2);
#pragma GCC unroll 8
      for (int m = 0; m < rows; ++m)
#pragma GCC unroll 8
        for (int n = 0; n < vectors; ++n) sums[m][n] += t.rows[m][k] * at(weights + n * lanes);
    }
  const Tile end = t;  // stores through `result` could change `t`, for all that the compiler knows
#pragma GCC unroll 8
  for (int m = 0; m < rows; ++m)
#pragma GCC unroll 8
    for (int n = 0; n < vectors; ++n) {
      Vector sum = sums[m][n];
      if (end.bias) sum += at(end.bias + n * lanes);
      if (end.addend) sum += at(end.addend + m * end.pitch + n * lanes);
      at(end.result + m * end.pitch + n * lanes) = clamp(sum, end.low, end.high);
    }
}

template <int rows = most_rows, int vectors = most_vectors> void multiply(const Tile& t, int row_count, int vector_count) {
  if constexpr (rows > 1)
    if (row_count < rows) return multiply<rows - 1, vectors>(t, row_count, vector_count);
  if constexpr (vectors > 1)
    if (vector_count < vectors) return multiply<rows, vectors - 1>(t, row_count, vector_count);
  multiply<rows, vectors>(t);
}

// Runs `t` for `count` rows, which `row(i)` gives, in tiles of even height. Meanwhile it fetches as many weights
// again, since those that follow in memory are needed next.
template <class Row> void multiply_rows(Tile t, int64_t count, int width, Row row) {
  const int64_t tiles = (count + most_rows - 1) / most_rows, values = t.runs * t.length;
  t.wanted = reinterpret_cast<const char*>(t.weights + values * width);
  t.wanted_step = std::min<int64_t>(64, (width * sizeof(float) + tiles - 1) / tiles);
  for (int64_t n = 0, first = 0; n < tiles; ++n) {
    const int height = (count - first) / (tiles - n);
    for (int m = 0; m < height; ++m) t.rows[m] = row(first + m);
    multiply(t, height, width / lanes);
    first += height, t.result += height * t.pitch, t.wanted += values * t.wanted_step;
    if (t.addend) t.addend += height * t.pitch;
  }
}

}  // namespace shoal::tiled
#pragma GCC visibility pop
