// A kernel that runs a whole loop. See transforms/lifting/persistent_loops.py.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

namespace shoal {

// Waits for all threads of the kernel, and makes what they wrote visible.
__device__ __forceinline__ void barrier() {
  if (gridDim.x == 1) __syncthreads();
  else cooperative_groups::this_grid().sync();
}

// As cudaLaunchKernel, but with no more blocks than can run at once. Any others would never reach a barrier.
inline cudaError_t launch_persistent(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                     cudaStream_t stream) {
  if (grid.x == 1) return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
  int device = 0, processors = 0, each = 0;
  if (auto status = cudaGetDevice(&device)) return status;
  if (auto status = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)) return status;
  if (auto status = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x, shared)) return status;
  grid.x = std::min<unsigned>(grid.x, processors * std::min(each, 2));
  return cudaLaunchCooperativeKernel(kernel, grid, block, arguments, shared, stream);
}

}  // namespace shoal
