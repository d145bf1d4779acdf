// A product with one constant matrix on the CPU, as a convolution with a kernel of one pixel.
#include "tiled.h"

namespace shoal::tiled {

void gemm(Plans& plans, const Options& options, const Tensor& x, const Tensor& w, const Tensor& bias,
          const Tensor& residual, const Tensor& y) {
  if (element_count(x) == 0 || element_count(y) == 0) return finish(nullptr, options, {}, bias, y.rank - 1, residual, y);
  const auto stage = [&](Scratch::Role role, const Tensor& t) { return plans.scratch.stage(nullptr, role, t, in_float32(t)); };
  const Tensor room = plans.scratch.room(Scratch::y, y, in_float32(y));
  const Operands t = as_convolution({stage(Scratch::x, x), w, stage(Scratch::bias, bias), stage(Scratch::residual, residual), room});
  conv(plans, Window({1, 1}, {1, 1}, {1, 1}, {0, 0}), options, t.x, t.w, t.bias, t.residual, t.y);
  if (room.data != y.data) copy(nullptr, room, y);
}

}  // namespace shoal::tiled
