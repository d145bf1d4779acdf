#include <dace/types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "../common/staging.h"

namespace shoal {

void run(const Combination& c, CUstream_st*) {
  constexpr int length = 512;
  const int64_t runs = run_count(c, length);
#pragma omp parallel for if (element_count(c.y) > 1 << 14)
  for (int64_t run = 0; run < runs; ++run) {
    if (c.y.type == Type::float64 || c.y.type == Type::int32) combine<double, dace::float16, dace::bfloat16, length>(c, run);
    else combine<float, dace::float16, dace::bfloat16, length>(c, run);
  }
}

void* allocate(size_t bytes) {
  void* buffer = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  if (!buffer) throw std::runtime_error("out of memory while allocating " + std::to_string(bytes) + " bytes");
  return buffer;
}

void release(void* buffer) { std::free(buffer); }

static uintptr_t mapped_begin = 0, mapped_end = 0;

// Only for a read-only mapping of a file, which starts on a page and lasts as long as the process.
extern "C" void shoal_weights_are_mapped(uintptr_t begin, uintptr_t size) { mapped_begin = begin, mapped_end = begin + size; }

void release_pages(const Tensor& w) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(w.data), page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = begin / page * page, end = begin + element_count(w) * element_bytes(w.type);
  if (mapped_begin <= begin && end <= mapped_end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace shoal
