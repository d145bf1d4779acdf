// The GPU kernels behind shoal::fused.
#pragma once

#include "../common/staging.h"
#include "tuning.h"

#pragma GCC visibility push(hidden)
namespace shoal::fused {

// Rows of q, k, v and y are gapless and aligned to 16 bytes.
void launch_attention(cudaStream_t, const Scoring&, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                      const Tensor& tiles, const Tensor& y, float* statistics);

// All operands are row-major.
void launch_layer_norm(cudaStream_t, const Normalization&, const Tensor& x, const Tensor& scale, const Tensor& bias,
                       const Tensor& y);

// All operands are row-major, and the first states are the residual. It takes the scratch's workspace.
void launch_recurrence(cudaStream_t, const Recurrent&, const Operands&, const Tensor& running, Scratch&);

}  // namespace shoal::fused
#pragma GCC visibility pop
