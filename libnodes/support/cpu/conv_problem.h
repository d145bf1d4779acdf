// What the forms of a convolution on the CPU share: its operands, its activation, and each thread's part.
#pragma once

#include <omp.h>

#include <numeric>

#include "sums.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

// In floats: the part of the input that a thread keeps in its L2 cache, and the weights that it reads per step.
constexpr int64_t cached_input = 96 << 10, cached_weights = 32 << 10;
constexpr int64_t most_pixels = 240;

// All operands are gapless and channels-last, with three spatial dimensions. A pair of int16 counts as one channel.
struct Problem {
  const float *x, *bias, *residual;
  float* y;
  int64_t batch, channels, depth, height, width, filters, layers, rows, columns;  // the last three are the result's
  Window window;
  float low, high;
  Options curve;  // an activation that does more than clamp
  Epilogue then;
  Scratch* scratch;
  int64_t groups;  // only `direct` takes several, and the filters of each then fill whole vectors

  Sums sums(int64_t most) const { return {then, y, pixels(), filters, most, *scratch}; }
  Problem writing_to(float* origin) const {
    Problem p = *this;
    return p.y = origin, p;
  }
  int64_t pixels() const { return batch * layers * rows * columns; }
  int64_t taps() const { return window.kernel[0] * window.kernel[1] * window.kernel[2]; }
  int64_t group_channels() const { return channels / groups; }
  bool is_small() const { return pixels() * filters * group_channels() * taps() < 1 << 20; }
  int64_t panels() const { return groups * ceil_div(filters / groups, panel); }
  int64_t group_of(int64_t p) const { return groups == 1 ? 0 : p / (panels() / groups); }
  int64_t first_of(int64_t p) const { return groups == 1 ? p * panel : group_of(p) * (filters / groups) + p % (panels() / groups) * panel; }
  int width_of(int64_t p) const { return std::min<int64_t>(panel, (groups == 1 ? filters : (group_of(p) + 1) * (filters / groups)) - first_of(p)); }
  // Packed weights fill whole vectors, with zeros where there is no filter.
  int64_t packed_filters() const { return rounded_up(filters, lanes); }
  int packed_width_of(int64_t p) const { return rounded_up(width_of(p), lanes); }
};

// Each kind gets a loop of its own, which the compiler can vectorize.
template <Activation kind, Activation... others> void apply_curve_as(const Problem& p, int64_t first, int64_t count, int64_t n) {
  if constexpr (sizeof...(others) > 0)
    if (p.curve.activation != kind) return apply_curve_as<others...>(p, first, count, n);
  const Options known{kind, p.curve.alpha};
  const int width = p.width_of(n);
  for (float *row = p.y + first * p.filters + p.first_of(n), *end = row + count * p.filters; row < end; row += p.filters)
    for (int c = 0; c < width; c += lanes) {
      float values[lanes];
      at(values) = read(row + c, width - c);
#pragma omp simd simdlen(lanes)
      for (int i = 0; i < lanes; ++i) values[i] = activate(values[i], known);
      write(row + c, width - c, at(values));
    }
}

// Applies the curve to panel `n` of `count` pixels, while they are still in the cache.
inline void apply_curve(const Problem& p, int64_t first, int64_t count, int64_t n) {
  using enum Activation;
  if (p.curve.activation != none) apply_curve_as<leaky_relu, sigmoid, tanh, gelu, gelu_tanh, swish, hard_swish>(p, first, count, n);
}

// Calls `work(problem, first item, count, first panel, end panel)` on all threads, for at most `most` items at a time.
// The problem that it gets says where its sums go.
template <class Work> void share_out(const Problem& p, int64_t items, int64_t most, Work work, bool are_pixels = true) {
  const int64_t threads = p.is_small() ? 1 : omp_get_max_threads(), panels = p.panels();
  int64_t blocks = ceil_div(items, most);
  // Splitting the panels shares out the weights, which is better when they are the larger part.
  int64_t sides = blocks >= 4 * threads ? 1 : std::gcd(panels, threads);
  if (items * sides < most_rows * threads) sides = std::min(panels, threads);  // too few items to give each a tile
  const int64_t rest = threads / sides;
  blocks = std::min(ceil_div(blocks, rest) * rest, items);
  const Sums sums = p.sums(are_pixels && sides == 1 ? most : 0);
#pragma omp parallel for collapse(2) if (threads > 1)
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t side = 0; side < sides; ++side) {
      const int64_t first = items * block / blocks, count = items * (block + 1) / blocks - first;
      work(p.writing_to(sums.origin(first)), first, count, panels * side / sides, panels * (side + 1) / sides);
      sums.after_block(first, count);
    }
  sums.after_all();
}

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
