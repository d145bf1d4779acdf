// Convolutions that take each product of their definition, as matrix products over the windows.
#pragma once

#include <vector>

#include "bytes.h"
#include "conv_problem.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

// The values under a window, as sheets of `count` runs that are `gap` apart. Adjacent pixels of a line form one run.
struct Runs {
  int64_t length, count = 1, gap = 0;
  std::vector<int64_t> sheets{0};  // where each starts

  explicit Runs(const Problem& p) : length(p.group_channels()) {
    const int64_t pitches[] = {p.height * p.width * p.channels, p.width * p.channels, p.channels};
    for (int d = 2; d >= 0; --d) {
      const int64_t taps = p.window.kernel[d], step = p.window.dilations[d] * pitches[d], inner = sheets.size();
      if (count == 1 && step == length) length *= taps;
      else if (count == 1) count = taps, gap = step;
      else
        for (int64_t i = inner; i < taps * inner; ++i) sheets.push_back(sheets[i - inner] + step);
    }
  }
};

// Where the windows of `count` pixels of the result start.
inline void find_windows(const Problem& p, uint64_t first, int64_t count, const float** starts) {
  const int64_t* strides = p.window.strides;
  uint64_t image = first;
  int64_t column = take(image, p.columns), row = take(image, p.rows), layer = take(image, p.layers);
  for (const int64_t step = strides[2] * p.channels; count > 0; column = 0) {
    const int64_t line = (image * p.depth + layer * strides[0]) * p.height + row * strides[1], taken = std::min(count, p.columns - column);
    const float* start = p.x + line * p.width * p.channels + column * step;
    for (int64_t i = 0; i < taken; ++i, start += step) *starts++ = start;
    count -= taken, ++row;
    if (row == p.rows) row = 0, ++layer;
    if (layer == p.layers) layer = 0, ++image;
  }
}

// `p` has no padding.
template <class Terms> void direct(const Problem& p, const typename Terms::Packed* weights) {
  const Runs runs(p);
  const int64_t* strides = p.window.strides;
  const int64_t length = runs.length, lines = runs.count * runs.sheets.size(), terms = lines * length;
  const int64_t step = cached_weights / panel, lines_at_once = std::max<int64_t>(step / length, 1);
  const int64_t part = ceil_div(length, ceil_div(length, step));
  // Few weights stay in the cache by themselves. If they narrow the input, its next block is what to fetch.
  const bool streams = lines * strides[0] * strides[1] * strides[2] == 1 && p.filters <= p.channels &&
                       terms * p.filters <= cached_weights;
  const int64_t most = std::clamp<int64_t>(cached_input / (streams ? 2 : 1) / p.channels, 60, most_pixels);
  share_out(p, p.pixels(), most, [&](const Problem& p, int64_t first, int64_t count, int64_t begin, int64_t end) {
    const float* starts[most_pixels];
    const int64_t share = count * p.channels / (end - begin);
    find_windows(p, first, count, starts);
    for (int64_t n = begin; n < end; apply_curve(p, first, count, n++)) {
      const int64_t filter = p.first_of(n), width = p.width_of(n), channel = p.groups == 1 ? 0 : p.group_of(n) * p.group_channels();
      for (int64_t line = 0, taken; line < lines; line += taken) {
        const int64_t run = line % runs.count, origin = channel + runs.sheets[line / runs.count] + run * runs.gap;
        taken = std::min(lines_at_once, runs.count - run);
        for (int64_t k = 0; k < length; k += part) {
          const int64_t place = first * p.filters + filter;
          Tile t{taken, std::min(part, length - k), runs.gap};
          t.weights = weights + filter * terms + (line * length + k) * rounded_up(width, lanes);
          t.result = p.y + place, t.pitch = p.filters;
          t.addend = line + k > 0 ? t.result : p.residual ? p.residual + place : nullptr;
          const bool is_last = line + t.runs == lines && k + t.length == length;
          t.bias = is_last && p.bias ? p.bias + filter : nullptr;
          t.low = is_last ? p.low : -INFINITY, t.high = is_last ? p.high : INFINITY;
          if (streams) t.wanted = reinterpret_cast<const char*>(starts[0] + count * p.channels + (n - begin) * share);
          const auto start = [&starts, offset = origin + k](int64_t i) { return starts[i] + offset; };
          multiply_rows<Terms>(t, count, width, start, share);
        }
      }
    }
  });
}

// The results along one dimension for which one position of the kernel lies inside the input.
struct Inside {
  int64_t first, end, offset, stride;

  Inside(const Problem& p, int d, int64_t k) : offset(k * p.window.dilations[d] - p.window.pads[d]), stride(p.window.strides[d]) {
    const int64_t inputs[] = {p.depth, p.height, p.width}, results[] = {p.layers, p.rows, p.columns};
    first = ceil_div(std::max<int64_t>(-offset, 0), stride);
    end = std::max(first, std::min(ceil_div(std::max<int64_t>(inputs[d] - offset, 0), stride), results[d]));
  }
  bool has(int64_t result) const { return first <= result && result < end; }
  int64_t source(int64_t result) const { return result * stride + offset; }
};

// Whether much of what the windows cover is padding, as with wide dilations, and a line fills a few tiles.
inline bool is_much_padding(const Problem& p) {
  double inside = p.batch;
  for (int d = 0; d < 3; ++d) {
    int64_t count = 0;
    for (int64_t k = 0; k < p.window.kernel[d]; ++k) count += Inside(p, d, k).end - Inside(p, d, k).first;
    inside *= count;
  }
  return inside < 0.7 * p.pixels() * p.taps() && p.columns >= 2 * most_rows && p.channels >= 32;
}

// Adds each position of the kernel to the results for which it lies inside the input, a line at a time.
template <class Terms> void tap_by_tap(const Problem& p, const typename Terms::Packed* weights) {
  const int64_t part = ceil_div(p.channels, ceil_div(p.channels, cached_weights / panel));
  share_out(p, p.pixels(), most_pixels, [&](const Problem& p, int64_t first, int64_t count, int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; apply_curve(p, first, count, n++)) {
      const auto add = [&](Tile t, int64_t pixel, int64_t pixels, const float* x) {
        t.result = p.y + pixel * p.filters + n * panel, t.pitch = p.filters;
        multiply_rows<Terms>(t, pixels, p.width_of(n), [x, step = p.window.strides[2] * p.channels](int64_t i) { return x + i * step; });
      };
      const float *own = p.y + n * panel, *residual = p.residual ? p.residual + first * p.filters + n * panel : nullptr;
      add({.weights = weights, .addend = residual, .low = -INFINITY, .high = INFINITY}, first, count, p.x);
      for (int64_t tap = 0; tap < p.taps(); ++tap) {
        uint64_t rest = tap;
        const Inside columns(p, 2, take(rest, p.window.kernel[2])), rows(p, 1, take(rest, p.window.kernel[1])), layers(p, 0, rest);
        for (int64_t k = 0; k < p.channels; k += part)
          for (int64_t line = first / p.columns; line * p.columns < first + count; ++line) {
            uint64_t image = line;
            const int64_t row = take(image, p.rows), layer = take(image, p.layers), start = line * p.columns;
            const int64_t left = std::max(columns.first, first - start), right = std::min(columns.end, first + count - start);
            if (left >= right || !rows.has(row) || !layers.has(layer)) continue;
            const int64_t source = ((image * p.depth + layers.source(layer)) * p.height + rows.source(row)) * p.width + columns.source(left);
            Tile t{.runs = 1, .length = std::min(part, p.channels - k), .addend = own + (start + left) * p.filters, .low = -INFINITY, .high = INFINITY};
            t.weights = weights + n * panel * p.taps() * p.channels + (tap * p.channels + k) * p.packed_width_of(n);
            add(t, start + left, right - left, p.x + source * p.channels + k);
          }
      }
      const float* bias = p.bias ? p.bias + n * panel : nullptr;
      add({.weights = weights, .bias = bias, .addend = own + first * p.filters, .low = p.low, .high = p.high}, first, count, p.x);
    }
  });
}

// `p` has no padding. The totals of the filters follow their `weights`.
inline void in_bytes(const Problem& p, int start, const float* weights, Scratch& scratch) {
  const Runs runs(p);
  const int64_t pairs = p.taps() * p.channels, terms = pairs / 2;
  const int64_t most = std::clamp<int64_t>(cached_input / 2 / terms, 60, most_pixels);
  float* memory = static_cast<float*>(scratch.get(Scratch::workspace, omp_get_max_threads() * most * terms * sizeof(float)));
  share_out(p, p.pixels(), most, [&](const Problem& p, int64_t first, int64_t count, int64_t begin, int64_t end) {
    const float* starts[most_pixels];
    find_windows(p, first, count, starts);
    ByteRows x(start, memory + omp_get_thread_num() * most * terms, count, pairs);
    for (int64_t i = 0; i < count; ++i)
      for (int64_t place = 0; const int64_t sheet : runs.sheets)
        for (int64_t run = 0; run < runs.count; ++run, place += runs.length) x.fill(i, place, starts[i] + sheet + run * runs.gap, runs.length);
    for (int64_t n = begin; n < end; ++n)
      x.multiply(weights + n * panel * terms, weights + p.packed_filters() * terms + n * panel, p.width_of(n),
                 p.y + first * p.filters + n * panel, p.filters, false, true);
  });
}

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
