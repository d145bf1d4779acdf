#include <dace/types.h>

#include <cstdlib>
#include <stdexcept>

#include "staging.h"

namespace shoal {

void run(const Combination& c, CUstream_st*) {
  const int64_t count = element_count(c.y), row = c.y.shape[c.y.rank - 1];
#pragma omp parallel for if (count > 1 << 14)
  for (int64_t flat = 0; flat < count; flat += row) combine<float, dace::float16, dace::bfloat16>(c, flat, row);
}

void* allocate(size_t bytes) {
  void* buffer = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  if (!buffer) throw std::runtime_error("out of memory while allocating " + std::to_string(bytes) + " bytes");
  return buffer;
}

void release(void* buffer) { std::free(buffer); }

}  // namespace shoal
