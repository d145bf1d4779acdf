// Matmuls in which each row chooses its matrix. The rows that chose the same one share the loads of its weights, which
// are read where they lie, since a packed copy would double a model's memory.
#include <numeric>

#include "rows.h"

namespace shoal::rows {
namespace {

// A tile's sums, a vector of each of its rows and one of weights must fit into the registers.
constexpr int tile_rows = lanes == 16 ? 4 : 3, tile_columns = lanes == 16 ? 6 : 4;

struct Row {
  const float* x;
  float* y;
};

template <class Terms> Vector start_of(const typename Terms::Packed* from, int64_t count) {
  typename Terms::Packed padded[lanes] = {};
  std::copy_n(from, count, padded);
  return Terms::load(padded);
}

// Gives `rows` of them their results in the `count` columns from `first` on.
template <class Terms, int rows = tile_rows>
void multiply(const Row* given, int64_t height, const Tensor& w, int64_t matrix, int64_t first, int count) {
  if constexpr (rows > 1)
    if (height < rows) return multiply<Terms, rows - 1>(given, height, w, matrix, first, count);
  const typename Terms::Packed* weights[tile_columns];
  for (int n = 0; n < tile_columns; ++n)
    weights[n] = static_cast<const typename Terms::Packed*>(w.data) + matrix * w.strides[0] + (first + std::min(n, count - 1)) * w.strides[1];
  Vector sums[rows][tile_columns] = {};
  const auto step = [&](auto value, auto weight) __attribute__((always_inline)) {
    Vector values[rows];
#pragma GCC unroll 8
    for (int m = 0; m < rows; ++m) values[m] = value(given[m].x);
#pragma GCC unroll 8
    for (int n = 0; n < tile_columns; ++n) {
      const Vector own = weight(weights[n]);
#pragma GCC unroll 8
      for (int m = 0; m < rows; ++m) sums[m][n] += values[m] * own;
    }
  };
  const int64_t rest = w.shape[2] % lanes, whole = w.shape[2] - rest;
  if (rest) step([&](auto* x) { return tiled::read(x + whole, rest); }, [&](auto* from) { return start_of<Terms>(from + whole, rest); });
  for (int64_t k = 0; k < whole; k += lanes) step([&](auto* x) { return at(x + k); }, [&](auto* from) { return Terms::load(from + k); });
#pragma GCC unroll 32
  for (int i = 0; i < rows * tile_columns; ++i)
    if (i % tile_columns < count) given[i / tile_columns].y[first + i % tile_columns] = fold_lanes(sums[i / tile_columns][i % tile_columns], std::plus());
}

// The rows from starts[e] to before starts[e + 1] chose the matrix e.
template <class Terms> void multiply_all(const std::vector<Row>& rows, const std::vector<int64_t>& starts, const Tensor& w) {
#pragma omp parallel if (int64_t(rows.size()) * w.shape[1] * w.shape[2] >= 1 << 15)
  for (int64_t matrix = 0; matrix < w.shape[0]; ++matrix) {
    // So many rows stay in the second-level cache.
    const int64_t end = starts[matrix + 1], batch = tiled::rounded_up((1 << 16) / (w.shape[2] + 1) + 1, tile_rows);
    for (int64_t top = starts[matrix]; top < end; top += batch)
#pragma omp for schedule(static) nowait
      for (int64_t first = 0; first < w.shape[1]; first += tile_columns)
        for (int64_t row = top; row < std::min(top + batch, end); row += tile_rows)
          multiply<Terms>(&rows[row], end - row, w, matrix, first, std::min<int64_t>(tile_columns, w.shape[1] - first));
  }
}

}  // namespace

void routed_gemm(Plans& plans, const Tensor& given_x, const Tensor& w, const Tensor& routes, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const Tensor x = plans.scratch.stage(nullptr, Scratch::x, given_x, in_float32(given_x));
  const Tensor y = plans.scratch.room(Scratch::y, given_y, in_float32(given_y));
  const int64_t choices = routes.shape[1], count = routes.shape[0] * choices;
  const auto route = [&](int64_t i) { return static_cast<const int32_t*>(routes.data)[i / choices * routes.strides[0] + i % choices * routes.strides[1]]; };
  std::vector<int64_t> starts(w.shape[0] + 1);
  for (int64_t i = 0; i < count; ++i) ++starts[route(i)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Row> rows(count);
  for (int64_t i = count - 1; i >= 0; --i)
    rows[--starts[route(i)]] = {static_cast<const float*>(x.data) + (x.shape[1] == 1 ? i / choices : i) * x.shape[2], static_cast<float*>(y.data) + i * y.shape[2]};
  if (w.type == Type::float32) multiply_all<tiled::Floats>(rows, starts, w);
  else if (w.type == Type::float16) multiply_all<tiled::Halves<false>>(rows, starts, w);
  else multiply_all<tiled::Halves<true>>(rows, starts, w);
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::rows
