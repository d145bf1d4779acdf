// Float convolutions whose filters fill little of a vector, as a network's last often does. Here the terms fill it.
#pragma once

#include "conv_direct.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

constexpr int most_few_filters = lanes / 4 + (lanes == 8);

// Whether that saves more steps than it takes to add up each sum's lanes.
inline bool has_few_filters(const Problem& p) {
  if (p.filters > most_few_filters) return false;
  const Runs runs(p);
  const int64_t lines = runs.count * runs.sheets.size();
  return 3 * p.filters * (ceil_div(runs.length, lanes) * lines + 8) < 2 * runs.length * lines;
}

// `p` has no padding, and `weights` are channels-last.
template <int filters = most_few_filters> void few_filters(const Problem& p, const float* weights) {
  if constexpr (filters > 1)
    if (p.filters < filters) return few_filters<filters - 1>(p, weights);
  constexpr int tile = 4;
  const Runs runs(p);
  const int64_t terms = p.taps() * p.channels;
  share_out(p, p.pixels(), most_pixels, [&](const Problem& p, int64_t first, int64_t count, int64_t, int64_t) {
    const float* starts[most_pixels + tile];
    find_windows(p, first, count, starts);
    std::fill_n(starts + count, tile, starts[0]);
    for (int64_t pixel = 0; pixel < count; pixel += tile) {
      Vector sums[tile][filters] = {};
      const auto add = [&](int64_t place, const float* own, int used) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int i = 0; i < tile * filters; ++i)
          sums[i / filters][i % filters] += read(starts[pixel + i / filters] + place, used) * read(own + i % filters * terms, used);
      };
      const float* own = weights;
      for (const int64_t sheet : runs.sheets)
        for (int64_t run = 0; run < runs.count; ++run, own += runs.length) {
          int64_t k = 0;
          for (; k + lanes <= runs.length; k += lanes) add(sheet + run * runs.gap + k, own + k, lanes);
          if (k < runs.length) add(sheet + run * runs.gap + k, own + k, runs.length - k);
        }
#pragma GCC unroll 16
      for (int i = 0; i < tile * filters; ++i) {
        if (pixel + i / filters >= count) break;
        const int64_t place = (first + pixel) * filters + i;
        const float sum = fold_lanes(sums[i / filters][i % filters], std::plus()) + (p.bias ? p.bias[i % filters] : 0) + (p.residual ? p.residual[place] : 0);
        p.y[place] = sum < p.low ? p.low : sum > p.high ? p.high : sum;
      }
    }
    apply_curve(p, first, count, 0);
  });
}

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
