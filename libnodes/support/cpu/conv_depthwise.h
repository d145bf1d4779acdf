// Convolutions in which each channel has one filter of its own.
#pragma once

#include <vector>

#include "conv_problem.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

// A line of the input that lies under a line of windows, and its row of each filter.
struct Source {
  const float *x, *weights;
};

constexpr int tile = 7, block = 16 * tile;

// A vector of channels, from `c` on, of `count` results from `column` on. The first is the result's pixel `pixel`.
// `taps` neighbours in the kernel share the inputs that they load, which takes a `known_stride` unless there is one.
template <int taps, int known_stride>
SHOAL_INLINE void depthwise_tile(const Problem& p, const std::vector<Source>& sources, int64_t pixel, int64_t column, int count, int64_t c, int used) {
  constexpr int inputs = (tile - 1) * known_stride + taps;
  const int64_t gap = taps > 1 ? 1 : p.window.strides[2], kernel = taps > 1 ? taps : p.window.kernel[2];
  Vector sums[tile] = {};
  for (const Source& source : sources)
    for (int64_t k = 0, first = column * p.window.strides[2] - p.window.pads[2]; k < kernel; k += taps, first += p.window.dilations[2]) {
      Vector weights[taps];
      for (int t = 0; t < taps; ++t) weights[t] = at(source.weights + (k + t) * p.packed_filters() + c);
      const auto add = [&](auto is_inside) __attribute__((always_inline)) {
        const float* x = source.x + first * p.channels + c;
#pragma GCC unroll 32
        for (int i = 0; i < inputs; ++i, x += gap * p.channels) {
          if (!is_inside(first + i * gap)) continue;
          const Vector values = read(x, used);
#pragma GCC unroll 8
          for (int m = 0; m < tile; ++m)
            if (const int t = i - m * known_stride; 0 <= t && t < taps) sums[m] += values * weights[t];
        }
      };
      if (first >= 0 && first + (inputs - 1) * gap < p.width) add([](int64_t) { return true; });
      else add([&](uint64_t place) { return place < uint64_t(p.width); });
    }
  if (!sources.empty())  // a tile leaps from pixel to pixel, which the processor's own prefetching does not follow
    for (int line = 0; line < known_stride; ++line) {
      const float* next = sources.back().x + ((line + 1) * p.width + column * known_stride) * p.channels + c;
#pragma GCC unroll 16
      for (int i = 0; i < tile * known_stride; ++i) __builtin_prefetch(next + i * p.channels, 0, 2);
    }
  const Vector bias = p.bias ? read(p.bias + c, used) : Vector{};
#pragma GCC unroll 8
  for (int m = 0; m < tile; ++m) {
    const int64_t place = (pixel + m) * p.channels + c;
    __builtin_prefetch(p.y + place + 2 * tile * p.channels, 1, 2);
    if (m < count) write(p.y + place, used, clamp(p.residual ? sums[m] + bias + read(p.residual + place, used) : sums[m] + bias, p.low, p.high));
  }
}

template <int taps, int known_stride> void depthwise_as(const Problem& given, const float* weights) {
  const int64_t blocks = ceil_div(given.columns, block), *kernel = given.window.kernel;
#pragma omp parallel if (given.pixels() * given.channels * given.taps() >= 1 << 17)
  {
    const Problem p = given;  // which no store can change
    std::vector<Source> sources;
#pragma omp for
    for (int64_t item = 0; item < p.batch * p.layers * p.rows * blocks; ++item) {
      uint64_t image = item;
      const int64_t first = take(image, blocks) * block, start = image * p.columns, end = std::min(first + block, p.columns);
      const int64_t top = take(image, p.rows) * p.window.strides[1] - p.window.pads[1];
      const int64_t front = take(image, p.layers) * p.window.strides[0] - p.window.pads[0];
      sources.clear();
      for (int64_t i = 0; i < kernel[0]; ++i)
        for (int64_t j = 0; j < kernel[1]; ++j)
          if (const uint64_t layer = front + i * p.window.dilations[0], row = top + j * p.window.dilations[1]; layer < p.depth && row < p.height)
            sources.push_back({p.x + ((image * p.depth + layer) * p.height + row) * p.width * p.channels,
                               weights + (i * kernel[1] + j) * kernel[2] * p.packed_filters()});
      for (int64_t column = first; column < end; column += tile) {
        const int count = std::min<int64_t>(tile, end - column);
        int64_t c = 0;
        for (; c + lanes <= p.channels; c += lanes) depthwise_tile<taps, known_stride>(p, sources, start + column, column, count, c, lanes);
        if (c < p.channels) depthwise_tile<taps, known_stride>(p, sources, start + column, column, count, c, p.channels - c);
      }
      for (int64_t n = 0; n < p.panels(); ++n) apply_curve(p, start + first, end - first, n);
    }
  }
}

// `weights` has a row of all filters for each position of the kernel.
inline void depthwise(const Problem& p, const float* weights) {
  const int64_t taps = p.window.dilations[2] == 1 ? p.window.kernel[2] : 0, stride = p.window.strides[2];
  if (taps == 3 && stride <= 2) return (stride == 1 ? depthwise_as<3, 1> : depthwise_as<3, 2>)(p, weights);
  if (taps == 5 && stride <= 2) return (stride == 1 ? depthwise_as<5, 1> : depthwise_as<5, 2>)(p, weights);
  (taps == 7 && stride == 1 ? depthwise_as<7, 1> : depthwise_as<1, 1>)(p, weights);
}

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
