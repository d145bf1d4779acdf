// A recurrent layer on the CPU. Each step is one matmul with packed weights, and one vectorized loop over the gates.
#include "../common/cells.h"
#include "tiled.h"

namespace shoal::tiled {
namespace {

template <Cell cell>
void advance_row(int64_t width, const float* given, const float* fed, const float* bias, float* hidden, float* memory) {
#pragma omp simd
  for (int64_t j = 0; j < width; ++j)
    hidden[j] = advance<cell>(memory[j], bias[j], [&](int g) { return given[g * width + j]; }, [&](int g) { return fed[g * width + j]; });
}

}  // namespace

void recurrence(Plans& plans, const Recurrent& how, const Tensor& given_x, const Tensor& given_w, const Tensor& given_bias,
                const Tensor& given_start, const Tensor& given_running, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  Scratch& scratch = plans.steps;
  const auto plain = [&](Scratch::Role role, const Tensor& t) {
    if (!present(t) || t.type == Type::float32) return scratch.stage(nullptr, role, t, row_major(t));
    Tensor widened = scratch.duplicate(nullptr, role, t, Type::float32);
    return widened.constant = false, widened;
  };
  const auto floats = [](const Tensor& t) { return static_cast<float*>(t.data); };
  const Tensor w = plain(Scratch::w, given_w);
  const Tensor y = given_y.type == Type::float32 ? scratch.room(Scratch::y, given_y, row_major(given_y)) : scratch.spare(Scratch::y, in_float32(given_y));
  const float *x = floats(plain(Scratch::x, given_x)), *start = floats(plain(Scratch::residual, given_start));
  const float *bias = floats(plain(Scratch::bias, given_bias)), *running = floats(plain(Scratch::packed, given_running));
  const int64_t steps = given_x.shape[0], batch = y.shape[1], sides = y.shape[2], width = y.shape[3], columns = w.shape[1];
  float* fed = static_cast<float*>(scratch.get(Scratch::workspace, (batch * (columns + 2 * width) + width) * sizeof(float)));
  float *hidden = fed + batch * columns, *memory = hidden + batch * width, *zeros = memory + batch * width;
  std::fill_n(zeros, width, 0.f);
  Plans for_this_call;  // which packs weights that may change

  for (int64_t side = 0; side < sides; ++side) {
    const auto row = [&](int64_t t, int64_t b) { return ((t * batch + b) * sides + side) * width; };
    const Tensor weights(floats(w) + side * columns * width, Type::float32, {width, columns}, {1, width}, true);
    const Tensor state(hidden, Type::float32, {batch, width}, {width, 1}, false), sums(fed, Type::float32, {batch, columns}, {columns, 1}, false);
    const bool is_lstm = how.cell == Cell::lstm;
    for (int64_t b = 0; b < batch; ++b)
      std::copy_n(start + row(0, b), width, hidden + b * width), std::copy_n(start + row(is_lstm, b), width, memory + b * width);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t t = side || how.reverse ? steps - 1 - step : step;
      gemm(w.constant ? plans : for_this_call, {}, state, weights, {}, {}, sums);
#pragma omp parallel for if (batch > 1 && batch * columns > 1 << 13)
      for (int64_t b = 0; b < batch; ++b) {
        if (running && !running[t * batch + b]) {
          std::fill_n(floats(y) + row(t, b), width, 0.f);
          continue;
        }
        with_cell(how.cell, [&](auto cell) {
          advance_row<cell()>(width, x + ((t * batch + b) * sides + side) * columns, fed + b * columns,
                              bias ? bias + side * width : zeros, hidden + b * width, memory + b * width);
        });
        std::copy_n(hidden + b * width, width, floats(y) + row(t, b));
      }
    }
    for (int64_t b = 0; b < batch; ++b)
      for (int part = 0; part <= is_lstm; ++part) std::copy_n((part ? memory : hidden) + b * width, width, floats(y) + row(steps + part, b));
  }
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::tiled
