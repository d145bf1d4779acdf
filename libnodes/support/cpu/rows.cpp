// Attention and layer normalization on the CPU, a few rows at a time so that they stay in cache.
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <stdexcept>

#include "../common/staging.h"

namespace shoal::rows {
namespace {

// Weights that are too small to be normal numbers would slow down the product that follows.
inline float exp_of_negative(float x) { return x < -87.f ? 0.f : elementary::normal_exp(x); }

// Turns scores into weights that are yet to be divided by their sum, which it gives.
float exponentiate(float* scores, int64_t count) {
  float largest = -INFINITY, total = 0;
#pragma omp simd reduction(max : largest)
  for (int64_t n = 0; n < count; ++n) largest = scores[n] > largest ? scores[n] : largest;
  const float shift = largest == -INFINITY ? 0 : largest;
#pragma omp simd reduction(+ : total)
  for (int64_t n = 0; n < count; ++n) total += scores[n] = exp_of_negative(scores[n] - shift);
  return total;
}

// The start of a row of a tensor of the shape (batch, heads, rows, columns), where sizes of 1 repeat.
float* row_of(const Tensor& t, int64_t batch, int64_t head, int64_t row) {
  const auto offset = [&](int d, int64_t i) { return t.shape[d] == 1 ? 0 : i * t.strides[d]; };
  return static_cast<float*>(t.data) + offset(0, batch) + offset(1, head) + offset(2, row);
}

int64_t pitch(const Tensor& t) { return t.shape[2] == 1 ? t.shape[3] : t.strides[2]; }

Tensor floats(Tensor t) {
  t.type = Type::float32;
  return row_major(t);
}

}  // namespace

struct Plans {
  Scratch scratch;
};

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void attention(Plans& plans, const Scoring& scoring, const Tensor& given_q, const Tensor& given_k, const Tensor& given_v,
               const Tensor& given_mask, const Tensor& given_y) {
  if (element_count(given_y) == 0 || given_k.shape[2] == 0) return finish(nullptr, {}, {}, {}, 0, {}, given_y);
  const auto is_usable = [](const Tensor& t) { return !present(t) || (t.type == Type::float32 && is_matrix(t, -1)); };
  const auto stage = [&](Scratch::Role role, const Tensor& t) {
    return is_usable(t) ? t : plans.scratch.stage(nullptr, role, t, floats(t));
  };
  const Tensor q = stage(Scratch::x, given_q), k = stage(Scratch::w, given_k), v = stage(Scratch::residual, given_v);
  const Tensor mask = stage(Scratch::bias, given_mask);
  const Tensor y = is_usable(given_y) ? given_y : plans.scratch.room(Scratch::y, given_y, floats(given_y));
  const int64_t batches = q.shape[0], heads = q.shape[1], queries = q.shape[2], keys = k.shape[2], threads = omp_get_max_threads();

  const int64_t most_rows = std::max<int64_t>((64 << 10) / keys, 16), wanted = (2 * threads - 1) / (batches * heads) + 1;
  const int64_t blocks = std::max((queries - 1) / most_rows + 1, std::min(wanted, (queries + 15) / 16));
  const int64_t block = (queries - 1) / blocks + 1, line = (keys + 15) / 16 * 16, room = block * (line + 16);
  float* memory = static_cast<float*>(plans.scratch.get(Scratch::workspace, threads * room * sizeof(float)));
  bool failed = false;

#pragma omp parallel for collapse(3) reduction(|| : failed)
  for (int64_t batch = 0; batch < batches; ++batch)
    for (int64_t head = 0; head < heads; ++head)
      for (int64_t first = 0; first < queries; first += block) {
        const int64_t count = std::min(block, queries - first), group = head / (heads / k.shape[1]);
        const int64_t seen = scoring.causal ? std::min(keys, first + count) : keys;
        float *scores = memory + omp_get_thread_num() * room, *totals = scores + block * line;
        if (q.shape[3] == 0) std::fill_n(scores, count * line, 0.f);  // oneDNN refuses an empty sum
        else failed |= dnnl_sgemm('N', 'T', count, seen, q.shape[3], scoring.scale, row_of(q, batch, head, first), pitch(q),
                                  row_of(k, batch, group, 0), pitch(k), 0, scores, line);
        for (int64_t i = 0; i < count; ++i) {
          float* row = scores + i * line;
          if (present(mask)) {
            const float* terms = row_of(mask, batch, head, first + i);
            if (mask.shape[3] == 1) for (int64_t n = 0; n < seen; ++n) row[n] += terms[0];
            else for (int64_t n = 0; n < seen; ++n) row[n] += terms[n];
          }
          if (scoring.causal) std::fill(row + std::min(first + i + 1, seen), row + seen, -INFINITY);
          totals[i] = exponentiate(row, seen);
        }
        failed |= dnnl_sgemm('N', 'N', count, v.shape[3], seen, 1, scores, line, row_of(v, batch, group, 0), pitch(v), 0,
                             row_of(y, batch, head, first), pitch(y));
        for (int64_t i = 0; i < count; ++i) {
          float* row = row_of(y, batch, head, first + i);
          const float factor = 1 / totals[i];
          if (scoring.gives_zeros(totals[i])) std::fill(row, row + y.shape[3], 0);
          else for (int64_t n = 0; n < y.shape[3]; ++n) row[n] *= factor;
        }
      }
  if (failed) throw std::runtime_error("oneDNN failed to multiply the operands of attention, of shape " + describe(q));
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

void layer_norm(Plans& plans, const Normalization& how, const Tensor& given_x, const Tensor& given_scale,
                const Tensor& given_bias, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const auto stage = [&](Scratch::Role role, const Tensor& t) {
    return static_cast<const float*>(plans.scratch.stage(nullptr, role, t, floats(t)).data);
  };
  const float *all = stage(Scratch::x, given_x), *scale = stage(Scratch::w, given_scale), *bias = stage(Scratch::bias, given_bias);
  const Tensor room = plans.scratch.room(Scratch::y, given_y, floats(given_y));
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
