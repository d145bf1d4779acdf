// Layer normalization on the CPU, a row at a time so that it stays in cache.
#include "rows.h"

namespace shoal::rows {

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void layer_norm(Plans& plans, const Normalization& how, const Tensor& given_x, const Tensor& given_scale,
                const Tensor& given_bias, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const auto stage = [&](Scratch::Role role, const Tensor& t) {
    return static_cast<const float*>(plans.scratch.stage(nullptr, role, t, in_float32(t)).data);
  };
  const float *all = stage(Scratch::x, given_x), *scale = stage(Scratch::w, given_scale), *bias = stage(Scratch::bias, given_bias);
  const Tensor room = plans.scratch.room(Scratch::y, given_y, in_float32(given_y));
  const int64_t width = how.width(given_x), count = element_count(given_x);
#pragma omp parallel for if (count >= 1 << 14)
  for (int64_t first = 0; first < count; first += width) {
    const float* x = all + first;
    float *y = static_cast<float*>(room.data) + first, total = 0, squares = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t n = 0; n < width; ++n) total += x[n];
    const float mean = how.centered ? total / width : 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t n = 0; n < width; ++n) squares += (x[n] - mean) * (x[n] - mean);
    const float factor = 1 / std::sqrt(squares / width + float(how.epsilon));
    if (scale) for (int64_t n = 0; n < width; ++n) y[n] = (x[n] - mean) * factor * scale[n];
    else for (int64_t n = 0; n < width; ++n) y[n] = (x[n] - mean) * factor;
    if (bias) for (int64_t n = 0; n < width; ++n) y[n] += bias[n];
  }
  if (room.data != given_y.data) copy(nullptr, room, given_y);
}

}  // namespace shoal::rows
