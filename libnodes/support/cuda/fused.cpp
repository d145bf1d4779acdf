// Brings the operands of attention, norms and recurrent layers into the form that their GPU kernels take.
#include "fused.h"

namespace shoal::fused {

struct Plans {
  Scratch scratch;
};

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void attention(Plans& plans, cudaStream_t stream, const Scoring& scoring, const Tensor& q, const Tensor& k,
               const Tensor& v, const Tensor& mask, const Tensor& tiles, const Tensor& y, float* statistics) {
  if (element_count(y) == 0) return;
  const auto stage = [&](Scratch::Role role, const Tensor& t) {
    return has_aligned_rows(t) ? t : plans.scratch.duplicate(stream, role, t);
  };
  const Tensor room = has_aligned_rows(y) ? y : plans.scratch.spare(Scratch::y, y);
  launch_attention(stream, scoring, stage(Scratch::x, q), stage(Scratch::w, k), stage(Scratch::residual, v), mask, tiles,
                   room, statistics);
  if (room.data != y.data) copy(stream, room, y);
}

void layer_norm(Plans& plans, cudaStream_t stream, const Normalization& how, const Tensor& x, const Tensor& scale,
                const Tensor& bias, const Tensor& y) {
  if (element_count(y) == 0) return;
  const auto stage = [&](Scratch::Role role, const Tensor& t) { return plans.scratch.stage(stream, role, t, row_major(t)); };
  const Tensor room = plans.scratch.room(Scratch::y, y, row_major(y));
  launch_layer_norm(stream, how, stage(Scratch::x, x), stage(Scratch::w, scale), stage(Scratch::bias, bias), room);
  if (room.data != y.data) copy(stream, room, y);
}

void recurrence(Plans& plans, cudaStream_t stream, const Recurrent& how, const Tensor& x, const Tensor& w, const Tensor& bias,
                const Tensor& start, const Tensor& running, const Tensor& y) {
  if (element_count(y) == 0) return;
  const auto stage = [&](Scratch::Role role, const Tensor& t) { return plans.scratch.stage(stream, role, t, row_major(t)); };
  const Operands staged{stage(Scratch::x, x), stage(Scratch::w, w), stage(Scratch::bias, bias), stage(Scratch::residual, start),
                        plans.scratch.room(Scratch::y, y, row_major(y))};
  launch_recurrence(stream, how, staged, stage(Scratch::packed, running), plans.scratch);
  if (staged.y.data != y.data) copy(stream, staged.y, y);
}

}  // namespace shoal::fused
