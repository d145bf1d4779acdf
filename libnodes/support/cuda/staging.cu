#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../common/staging.h"
#include "tuning.h"

namespace shoal {
namespace {

constexpr int block = 256, length = 4;

template <class T> __global__ void combine_kernel(const __grid_constant__ Combination c, int64_t count) {
  const int64_t flat = int64_t(blockIdx.x) * block + threadIdx.x;
  if (flat < count) combine<T, __half, __nv_bfloat16, length>(c, flat);
}

}  // namespace

void run(const Combination& c, cudaStream_t stream) {
  const int64_t count = run_count(c, length);
  const auto kernel = c.y.type == Type::float64 ? combine_kernel<double> : combine_kernel<float>;
  kernel<<<(count + block - 1) / block, block, 0, stream>>>(c, count);
  check(cudaGetLastError(), "copying a tensor");
}

void* allocate(size_t bytes) {
  void* buffer = nullptr;
  check(cudaMalloc(&buffer, bytes), "allocating a workspace on the GPU");
  return buffer;
}

void release(void* buffer) { cudaFree(buffer); }

}  // namespace shoal
