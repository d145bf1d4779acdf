// Max pooling on the CPU. oneDNN's gives the lowest finite number for a window of -inf, and may drop a NaN.
#include "tiled.h"

namespace shoal::tiled {

void pool(Plans& plans, const Window& window, Pooling, const Tensor& given_x, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const auto layout = [](Tensor t) { return t.type = Type::float32, channels_last(t); };
  const Tensor x = plans.scratch.stage(nullptr, Scratch::x, given_x, layout(given_x));
  const Tensor y = plans.scratch.room(Scratch::y, given_y, layout(given_y));
  const int64_t channels = y.shape[1], pixels = element_count(y) / channels;
#pragma omp parallel for if (element_count(y) > 1 << 13)
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    // For each dimension, the offset of the window's first element inside x, the step to the next, and their number.
    int64_t first[3] = {}, step[3] = {}, count[3] = {1, 1, 1};
    uint64_t image = pixel;
    for (int d = window.rank - 1; d >= 0; --d) {
      const int64_t gap = window.dilations[d], start = take(image, y.shape[d + 2]) * window.strides[d] - window.pads[d];
      const int64_t skipped = (std::max<int64_t>(-start, 0) + gap - 1) / gap;
      count[d] = std::min(window.kernel[d], (std::max<int64_t>(x.shape[d + 2] - start, 0) + gap - 1) / gap) - skipped;
      first[d] = (start + skipped * gap) * x.strides[d + 2], step[d] = gap * x.strides[d + 2];
    }
    const float* corner = static_cast<float*>(x.data) + image * x.strides[0] + first[0] + first[1] + first[2];
    float* __restrict result = static_cast<float*>(y.data) + pixel * channels;
    std::fill_n(result, channels, -INFINITY);
    for (int64_t i = 0; i < count[0]; ++i)
      for (int64_t j = 0; j < count[1]; ++j)
        for (int64_t k = 0; k < count[2]; ++k) {
          const float* values = corner + i * step[0] + j * step[1] + k * step[2];
          for (int64_t c = 0; c < channels; ++c) result[c] = op::max(result[c], values[c]);
        }
  }
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::tiled
