// Other ways to launch the kernels that DaCe generates.
#pragma once

#include <algorithm>

namespace shoal {

// As cudaLaunchKernel, for a kernel that starts with `await_inputs`, on Hopper or later.
inline cudaError_t launch_early(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared, stream, &early, 1};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

// As cudaLaunchKernel, in parts, since CUDA limits a grid's second and third dimensions.
// `first` is one of the arguments, which the kernel adds to blockIdx.y and blockIdx.z.
inline cudaError_t launch_in_parts(uint3& first, const void* kernel, dim3 grid, dim3 block, void** arguments,
                                   size_t shared, cudaStream_t stream) {
  constexpr unsigned most = 65535;
  for (first.z = 0; first.z < grid.z; first.z += most)
    for (first.y = 0; first.y < grid.y; first.y += most) {
      const dim3 part(grid.x, std::min(grid.y - first.y, most), std::min(grid.z - first.z, most));
      if (auto status = cudaLaunchKernel(kernel, part, block, arguments, shared, stream)) return status;
    }
  return cudaSuccess;
}

}  // namespace shoal
