// Max pooling on the CPU. oneDNN's gives the lowest finite number for a window of -inf, and may drop a NaN.
#include <limits>

#include "tiled.h"

namespace shoal::tiled {
namespace {

// Fewer channels fill no vector, so their windows go side by side.
constexpr int64_t fewest_channels = 16;

template <class T> constexpr T lowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -std::numeric_limits<T>::infinity();

// The elements of `x` under one window, in its first `dims` dimensions. `index` numbers the windows of those.
template <class T> struct Places {
  const T* corner;
  int64_t step[3] = {}, count[3] = {1, 1, 1};

  Places(const Window& window, const Tensor& x, const Tensor& y, int dims, uint64_t index) : corner(static_cast<T*>(x.data)) {
    for (int d = dims - 1; d >= 0; --d) {
      const int64_t gap = window.dilations[d], start = take(index, y.shape[d + 2]) * window.strides[d] - window.pads[d];
      const int64_t skipped = (std::max<int64_t>(-start, 0) + gap - 1) / gap;
      count[d] = std::min(window.kernel[d], (std::max<int64_t>(x.shape[d + 2] - start, 0) + gap - 1) / gap) - skipped;
      corner += (start + skipped * gap) * x.strides[d + 2], step[d] = gap * x.strides[d + 2];
    }
    corner += index * x.strides[0];
  }

  // Raises `length` results to the values that lie `offset` after each place.
  void raise(T* __restrict result, int64_t offset, int64_t length) const {
    for (int64_t i = 0; i < count[0]; ++i)
      for (int64_t j = 0; j < count[1]; ++j)
        for (int64_t k = 0; k < count[2]; ++k) {
          const T* values = corner + offset + i * step[0] + j * step[1] + k * step[2];
          for (int64_t c = 0; c < length; ++c) result[c] = op::max(result[c], values[c]);
        }
  }
};

template <class T> void by_pixels(const Window& window, const Tensor& x, const Tensor& y) {
  const int64_t channels = y.shape[1], pixels = element_count(y) / channels;
#pragma omp parallel for if (element_count(y) > 1 << 13)
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    T* result = static_cast<T*>(y.data) + pixel * channels;
    std::fill_n(result, channels, lowest<T>);
    Places<T>(window, x, y, window.rank, pixel).raise(result, 0, channels);
  }
}

// Takes the maximum of the lines under a line of windows, and then that at each of `starts` places along it.
template <class T> void by_lines(const Window& window, const Tensor& x, const Tensor& y, int64_t starts, int64_t padded) {
  const int last = window.rank - 1;
  const int64_t channels = y.shape[1], columns = y.shape[last + 2], lines = element_count(y) / channels / columns;
  const int64_t pad = window.pads[last], first = std::clamp<int64_t>(pad, 0, padded), end = std::clamp(pad + x.shape[last + 2], first, padded);
#pragma omp parallel if (element_count(y) > 1 << 13)
  {
    std::vector<T> line(padded * channels), all(starts * channels);
#pragma omp for
    for (int64_t n = 0; n < lines; ++n) {
      std::fill(line.begin(), line.end(), lowest<T>), std::fill(all.begin(), all.end(), lowest<T>);
      Places<T> places(window, x, y, last, n);
      places.raise(line.data() + first * channels, (first - pad) * channels, (end - first) * channels);
      places.corner = line.data(), places.step[0] = window.dilations[last] * channels;
      places.count[0] = window.kernel[last], places.count[1] = 1;
      places.raise(all.data(), 0, starts * channels);
      T* result = static_cast<T*>(y.data) + n * columns * channels;
      if (columns == starts) std::copy(all.begin(), all.end(), result);
      else
        for (int64_t c = 0, step = window.strides[last] * channels; c < channels; ++c)
          for (int64_t column = 0; column < columns; ++column) result[column * channels + c] = all[column * step + c];
    }
  }
}

template <class T> void maxima(const Window& window, const Tensor& x, const Tensor& y) {
  const int last = window.rank - 1;
  const int64_t starts = (y.shape[last + 2] - 1) * window.strides[last] + 1, padded = starts + (window.kernel[last] - 1) * window.dilations[last];
  const bool is_dense = window.strides[last] * y.shape[1] <= 2 * fewest_channels && padded <= 2 * x.shape[last + 2];
  if (y.shape[1] < fewest_channels && is_dense) by_lines<T>(window, x, y, starts, padded);
  else by_pixels<T>(window, x, y);
}

}  // namespace

void pool(Plans& plans, const Window& window, Pooling, const Tensor& given_x, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const auto layout = [](Tensor t) { return t.type = element_bytes(t.type) == 1 ? t.type : Type::float32, channels_last(t); };
  const Tensor x = plans.scratch.stage(nullptr, Scratch::x, given_x, layout(given_x));
  const Tensor y = plans.scratch.room(Scratch::y, given_y, layout(given_y));
  (y.type == Type::int8 ? maxima<int8_t> : y.type == Type::uint8 ? maxima<uint8_t> : maxima<float>)(window, x, y);
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::tiled
