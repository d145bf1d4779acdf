// Chooses between ways to run one problem on the GPU, by timing them.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <functional>
#include <string>
#include <vector>

#include "../common/tensor.h"

#pragma GCC visibility push(hidden)
namespace shoal {

// Runs the problem on operands of the layout for which it was made.
using Launch = std::function<void(cudaStream_t, const Operands&)>;

struct Candidate {
  std::string name;
  std::function<Launch()> prepare;  // gives an empty launch if the candidate turns out not to apply
  bool is_slow_to_prepare = false;
};

// The fastest candidate, or an empty launch if none applies. The choice is kept in the cache, under `problem`.
//
// Timing overwrites `operands.y` and waits for `stream`. Where it is not allowed, the choice for nearby sizes is
// taken, or else the first candidate. If SHOAL_CANDIDATE is a number, nothing is timed: the first candidate that
// applies is taken, counting around from that position.
Launch fastest(cudaStream_t stream, const Key& problem, const std::vector<Candidate>&, const Operands& operands);

// Whether `fastest` would only guess: it may not time, no candidate is asked for, and it has no record of `problem`.
bool would_guess(const Key& problem);

// Keeps the next kernel from starting before all earlier ones have ended, even if it was launched to start early.
void await_earlier_kernels(cudaStream_t);

// Of the current GPU.
const cudaDeviceProp& device_properties();

inline cudaDataType cuda_type(Type type) {
  switch (type) {
    case Type::float16: return CUDA_R_16F;
    case Type::bfloat16: return CUDA_R_16BF;
    case Type::float32: return CUDA_R_32F;
    case Type::float64: return CUDA_R_64F;
    case Type::complex64: return CUDA_C_32F;
    case Type::uint8: return CUDA_R_8F_E4M3;
    default: return CUDA_C_64F;
  }
}

void check(cudaError_t status, const char* action);

}  // namespace shoal
#pragma GCC visibility pop
