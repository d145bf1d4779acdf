#include <dace/types.h>

#include <cstdlib>
#include <stdexcept>

#include "staging.h"

namespace shoal {

void run(const Combination& c, CUstream_st*) {
  constexpr int length = 512;
  const int64_t runs = run_count(c, length);
#pragma omp parallel for if (element_count(c.y) > 1 << 14)
  for (int64_t run = 0; run < runs; ++run) combine<float, dace::float16, dace::bfloat16, length>(c, run);
}

void* allocate(size_t bytes) {
  void* buffer = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  if (!buffer) throw std::runtime_error("out of memory while allocating " + std::to_string(bytes) + " bytes");
  return buffer;
}

void release(void* buffer) { std::free(buffer); }

}  // namespace shoal
