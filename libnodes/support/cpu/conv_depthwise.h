// Convolutions in which each channel has one filter of its own.
#pragma once

#include <bit>
#include <vector>

#include "conv_problem.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

// How a vector of the input is loaded and multiplied. It gives that many `parts`, which are vectors of sums.
struct FloatChannels : Floats {
  static constexpr int parts = 1, tile = 7;
  static Vector read_channels(const float* from, int count) { return read(from, count); }
  static Vector part_of(Vector weights, int) { return weights; }
  static Vector step(Vector sums, Vector values, Vector weights) { return sums + values * weights; }
  static Vector in_order(const Vector* sums, int) { return sums[0]; }
};

// One part has the even channels of int16, and the other the odd ones.
struct IntegerChannels : Pairs {
  static constexpr int parts = 2, tile = lanes == 16 ? 7 : 4;
  static Vector read_channels(const int16_t* from, int count) {
    Vector v = read(reinterpret_cast<const float*>(from), count / 2);
    if (count % 2) v[count / 2] = std::bit_cast<float>(uint32_t(uint16_t(from[count - 1])));
    return v;
  }
  static Vector part_of(Vector weights, int part) { return Vector(Words(weights) & 0xffffu << 16 * part); }
  static Vector in_order(const Vector* sums, int part) {
    Integers places;
    for (int i = 0; i < lanes; ++i) places[i] = i % 2 * lanes + (part * lanes + i) / 2;
    return __builtin_shuffle(sums[0], sums[1], places);
  }
};

// A line of the input that lies under a line of windows, and its row of each filter.
template <class Terms> struct Source {
  const typename Terms::Factor *x, *weights;
};

constexpr int block = 112;

// The length of a row of the packed weights.
inline int64_t tap_pitch(const Problem& p) { return rounded_up(p.filters, 2 * lanes); }

// A vector of channels, from `c` on, of `count` results from `column` on. The first is the result's pixel `pixel`.
// `taps` neighbours in the kernel share the inputs that they load, which takes a `known_stride` unless there is one.
template <class Terms, int taps, int known_stride>
SHOAL_INLINE void depthwise_tile(const Problem& p, const std::vector<Source<Terms>>& sources, int64_t pixel, int64_t column, int count, int64_t c, int used) {
  constexpr int tile = Terms::tile, parts = Terms::parts, inputs = (tile - 1) * known_stride + taps;
  const int64_t gap = taps > 1 ? 1 : p.window.strides[2], kernel = taps > 1 ? taps : p.window.kernel[2];
  Vector sums[tile][parts] = {};
  for (const auto& source : sources)
    for (int64_t k = 0, first = column * p.window.strides[2] - p.window.pads[2]; k < kernel; k += taps, first += p.window.dilations[2]) {
      Vector weights[taps][parts];
#pragma GCC unroll 16
      for (int n = 0; n < taps * parts; ++n)
        weights[n / parts][n % parts] = Terms::part_of(Terms::read_channels(source.weights + (k + n / parts) * tap_pitch(p) + c, parts * lanes), n % parts);
      const auto add = [&](auto is_inside) __attribute__((always_inline)) {
        const auto* x = source.x + first * p.channels + c;
#pragma GCC unroll 32
        for (int i = 0; i < inputs; ++i, x += gap * p.channels) {
          if (!is_inside(first + i * gap)) continue;
          const Vector values = Terms::read_channels(x, used);
#pragma GCC unroll 16
          for (int n = 0; n < tile * parts; ++n)
            if (const int m = n / parts, t = i - m * known_stride; 0 <= t && t < taps)
              sums[m][n % parts] = Terms::step(sums[m][n % parts], values, weights[t][n % parts]);
        }
      };
      if (first >= 0 && first + (inputs - 1) * gap < p.width) add([](int64_t) { return true; });
      else add([&](uint64_t place) { return place < uint64_t(p.width); });
    }
  if (!sources.empty())  // a tile leaps from pixel to pixel, which the processor's own prefetching does not follow
    for (int line = 0; line < known_stride; ++line) {
      const auto* next = sources.back().x + ((line + 1) * p.width + column * known_stride) * p.channels + c;
#pragma GCC unroll 16
      for (int i = 0; i < tile * known_stride; ++i) __builtin_prefetch(next + i * p.channels, 0, 2);
    }
#pragma GCC unroll 2
  for (int part = 0; part < parts; ++part, c += lanes, used -= lanes) {
    if (used <= 0) break;
    const Vector bias = p.bias ? read(p.bias + c, used) : Vector{};
#pragma GCC unroll 8
    for (int m = 0; m < tile; ++m) {
      const int64_t place = (pixel + m) * p.channels + c;
      if (!p.then) __builtin_prefetch(p.y + place + 2 * tile * p.channels, 1, 2);
      if (m >= count) continue;
      const Vector sum = Terms::add(Terms::in_order(sums[m], part), bias);
      write(p.y + place, used, Terms::finish(p.residual ? Terms::add(sum, read(p.residual + place, used)) : sum, p.low, p.high));
    }
  }
}

template <class Terms, int taps, int known_stride> void depthwise_as(const Problem& given, const typename Terms::Factor* weights) {
  constexpr int tile = Terms::tile, width = Terms::parts * lanes;
  const int64_t blocks = ceil_div(given.columns, block), *kernel = given.window.kernel;
  const Sums sums = given.sums(std::min<int64_t>(block, given.columns));
#pragma omp parallel if (given.pixels() * given.channels * given.taps() >= 1 << 17)
  {
    std::vector<Source<Terms>> sources;
#pragma omp for
    for (int64_t item = 0; item < given.batch * given.layers * given.rows * blocks; ++item) {
      uint64_t image = item;
      const int64_t first = take(image, blocks) * block, start = image * given.columns, end = std::min(first + block, given.columns);
      const Problem p = given.writing_to(sums.origin(start + first));  // which no store can change
      const int64_t top = take(image, p.rows) * p.window.strides[1] - p.window.pads[1];
      const int64_t front = take(image, p.layers) * p.window.strides[0] - p.window.pads[0];
      sources.clear();
      for (int64_t i = 0; i < kernel[0]; ++i)
        for (int64_t j = 0; j < kernel[1]; ++j)
          if (const uint64_t layer = front + i * p.window.dilations[0], row = top + j * p.window.dilations[1]; layer < p.depth && row < p.height)
            sources.push_back({reinterpret_cast<const typename Terms::Factor*>(p.x) + ((image * p.depth + layer) * p.height + row) * p.width * p.channels,
                               weights + (i * kernel[1] + j) * kernel[2] * tap_pitch(p)});
      for (int64_t column = first; column < end; column += tile) {
        const int count = std::min<int64_t>(tile, end - column);
        int64_t c = 0;
        for (; c + width <= p.channels; c += width) depthwise_tile<Terms, taps, known_stride>(p, sources, start + column, column, count, c, width);
        if (c < p.channels) depthwise_tile<Terms, taps, known_stride>(p, sources, start + column, column, count, c, p.channels - c);
      }
      for (int64_t n = 0; n < p.panels(); ++n) apply_curve(p, start + first, end - first, n);
      sums.after_block(start + first, end - first);
    }
  }
}

// `weights` has a row of all filters for each position of the kernel. Here an int16 counts as a channel.
template <class Terms> void depthwise(const Problem& p, const typename Terms::Factor* weights) {
  const int64_t taps = p.window.dilations[2] == 1 ? p.window.kernel[2] : 0, stride = p.window.strides[2];
  if (taps == 3 && stride <= 2) return (stride == 1 ? depthwise_as<Terms, 3, 1> : depthwise_as<Terms, 3, 2>)(p, weights);
  if (taps == 5 && stride <= 2) return (stride == 1 ? depthwise_as<Terms, 5, 1> : depthwise_as<Terms, 5, 2>)(p, weights);
  (taps == 7 && stride == 1 ? depthwise_as<Terms, 7, 1> : depthwise_as<Terms, 1, 1>)(p, weights);
}

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
