#include "launch.cuh"

namespace shoal {
namespace {

constexpr int block = 256, length = 4;

template <class T> __global__ void combine_kernel(const __grid_constant__ Combination c, int64_t count) {
  const int64_t flat = int64_t(blockIdx.x) * block + threadIdx.x;
  if (flat < count) combine<T, __half, __nv_bfloat16, length>(c, flat);
}

// A combination of halves in gapless rows. The result comes first.
struct Rows {
  void* data[4];
  int64_t pitches[4];
  int items, width, unit;
  Divisor runs;
  Activator activate;
};

template <class T> __global__ __launch_bounds__(block) void combine_rows(const __grid_constant__ Rows p) {
  int row = blockIdx.x * block + threadIdx.x;
  const bool exists = row < p.items;
  const int first = p.runs.take(row) * 8;
  const auto at = [&](int n) { return static_cast<T*>(p.data[n]) + row * p.pitches[n] + first; };
  await_inputs();
  if (!exists) return;
  uint4 terms[3];
  SHOAL_EACH_LANE(3) terms[_lane] = load_halves(at(1 + _lane), p.data[1 + _lane] ? p.width - first : 0, p.unit);
  Floats sum{};
#pragma unroll
  for (const uint4& term : terms) {
    const Floats values = unpack<T>(term);
    SHOAL_EACH_LANE(8) sum[_lane] += values[_lane];
  }
  store_halves(at(0), pack<T>(p.activate(sum)), p.width - first, p.unit);
}

std::optional<Rows> as_rows(const Combination& c) {
  const int last = c.y.rank - 1;
  if (last > 1 || element_bytes(c.y.type) != 2 || element_count(c.y) >= 1 << 30) return {};
  Rows p{{}, {}, int(run_count(c, 8)), int(c.y.shape[last]), 8, runs_per_row(c, 8), c.options};
  int64_t bits = p.width | 8;
  for (int n = 0; n < 4; ++n) {
    const Tensor& t = n ? c.terms[n - 1] : c.y;
    if (!present(t)) continue;
    if (t.type != c.y.type || t.strides[last] != 1) return {};
    p.data[n] = t.data, p.pitches[n] = last ? t.strides[0] : 0;
    bits |= alignment(t) / 2 | p.pitches[n];
  }
  p.unit = bits & -bits;
  return p;
}

__global__ void only_wait(int) { await_inputs(); }

}  // namespace

void await_earlier_kernels(cudaStream_t stream) {
  if (device_properties().major >= 9) launch(only_wait, 1, 1, 0, stream, 0);
}

void run(const Combination& c, cudaStream_t stream) {
  if (const std::optional<Rows> rows = as_rows(c)) {
    const auto kernel = c.y.type == Type::float16 ? combine_rows<__half> : combine_rows<__nv_bfloat16>;
    return launch(kernel, ceil_div(rows->items, block), block, 0, stream, *rows);
  }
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
