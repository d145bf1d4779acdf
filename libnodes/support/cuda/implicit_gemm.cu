// A convolution as a matrix product on the tensor cores: pixels are rows, filters are columns.
//
// The vendors' kernels are faster on large problems. This one wins on small ones, where starting a kernel takes as
// long as running it: it fetches its weights while the kernel before it runs, and splits long sums over a cluster.
#include "launch.cuh"
#include "tuned.h"

namespace shoal::tuned {
namespace {

constexpr int depth = 64;  // of the part of the sum that one stage holds

struct Problem {
  const void *x, *w, *bias, *residual;
  void* y;
  int rows, columns, terms;
  int height, width;  // of x
  int strides[2], dilations[2], pads[2];
  Divisor channels, kernel_width, result_width, result_height, column_tiles;
  int steps_per_block;
  Activator activate;
};

SHOAL_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

SHOAL_DEVICE const float* in_block(const float* shared, unsigned rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

// A block computes M x N results, with warps_m x warps_n warps.
template <class T, int M, int N, int warps_m, int warps_n, int stages> struct Tile {
  static constexpr int threads = 32 * warps_m * warps_n, stage_bytes = (M + N) * depth * 2;
  static constexpr int pitch = N + 8;  // of the sums in shared memory
  static constexpr int tiles_m = M / warps_m / 16, tiles_n = N / warps_n / 8;
  static constexpr int rows_per_pass = threads / 8;  // when loading
  using Sums = float[tiles_m][tiles_n][4];

  static size_t shared_bytes(int steps) { return std::max(std::min(steps, stages) * stage_bytes, M * pitch * 4); }

  // Each thread copies one piece of 16 bytes from several rows of both operands.
  struct Loader {
    int start[M / rows_per_pass], top[M / rows_per_pass], left[M / rows_per_pass];
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8, first_column;

    SHOAL_DEVICE Loader(const Problem& p, int first_row, int first_column) : first_column(first_column) {
#pragma unroll
      for (int i = 0; i < M / rows_per_pass; ++i) {
        int rest = first_row + row + i * rows_per_pass;
        const bool exists = rest < p.rows;
        rest = exists ? rest : 0;
        left[i] = p.result_width.take(rest) * p.strides[1] - p.pads[1];
        top[i] = p.result_height.take(rest) * p.strides[0] - p.pads[0];
        start[i] = ((rest * p.height + top[i]) * p.width + left[i]) * int(p.channels.value);
        top[i] = exists ? top[i] : p.height;
      }
    }

    SHOAL_DEVICE void operator()(const Problem& p, uint32_t stage, int step) const {
      const int term = step * depth + chunk * 8;
      int rest = term;
      const int channel = p.channels.take(rest), right = p.kernel_width.take(rest) * p.dilations[1];
      const int down = rest * p.dilations[0], offset = (down * p.width + right) * int(p.channels.value) + channel;
#pragma unroll
      for (int i = 0; i < M / rows_per_pass; ++i) {
        const bool valid = term < p.terms && unsigned(top[i] + down) < p.height && unsigned(left[i] + right) < p.width;
        copy_async(stage + swizzled<8>(row + i * rows_per_pass, chunk),
                   static_cast<const T*>(p.x) + (valid ? start[i] + offset : 0), valid);
      }
#pragma unroll
      for (int i = 0; i < N / rows_per_pass; ++i) {
        const int column = first_column + row + i * rows_per_pass;
        const bool valid = term < p.terms && column < p.columns;
        copy_async(stage + swizzled<8>(M + row + i * rows_per_pass, chunk),
                   static_cast<const T*>(p.w) + (valid ? column * p.terms + term : 0), valid);
      }
    }
  };

  static SHOAL_DEVICE int warp_row() { return threadIdx.x / 32 / warps_n * tiles_m * 16; }
  static SHOAL_DEVICE int warp_column() { return threadIdx.x / 32 % warps_n * tiles_n * 8; }

  // Adds 16 terms to the sums.
  static SHOAL_DEVICE void multiply(Sums& sums, uint32_t stage, int slice) {
    const int lane = threadIdx.x % 32;
    uint32_t a[tiles_m][4], b[tiles_n / 2][4];
#pragma unroll
    for (int m = 0; m < tiles_m; ++m)
      load_matrices(a[m], stage + swizzled<8>(warp_row() + m * 16 + lane % 16, slice * 2 + lane / 16));
#pragma unroll
    for (int n = 0; n < tiles_n / 2; ++n)
      load_matrices(b[n], stage + swizzled<8>(M + warp_column() + n * 16 + lane / 16 * 8 + lane % 8, slice * 2 + lane / 8 % 2));
#pragma unroll
    for (int m = 0; m < tiles_m; ++m)
#pragma unroll
      for (int n = 0; n < tiles_n; ++n) multiply_add<T>(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
  }

  // The blocks of a cluster each finish some rows, adding up the parts in a fixed order.
  static SHOAL_DEVICE void finish(const Problem& p, const Sums& sums, float* shared, int first_row, int first_column) {
    constexpr int rows_at_once = threads / (N / 8), passes = M / rows_at_once;
    const int lane = threadIdx.x % 32, column = threadIdx.x % (N / 8) * 8, share = M / gridDim.z;
    const int own_row = blockIdx.z * share + threadIdx.x / (N / 8);
    const int end = first_column + column < p.columns ? min((blockIdx.z + 1) * share, unsigned(p.rows - first_row)) : 0;
    const auto place = [&](int row) { return (first_row + row) * p.columns + first_column + column; };

    const uint4 bias = load_16_bytes(static_cast<const T*>(p.bias) + first_column + column, p.bias && end);
    uint4 residuals[passes];
#pragma unroll
    for (int i = 0, row = own_row; i < passes; ++i, row += rows_at_once)
      residuals[i] = load_16_bytes(static_cast<const T*>(p.residual) + place(row), p.residual && row < end);

    __syncthreads();
#pragma unroll
    for (int m = 0; m < tiles_m; ++m)
#pragma unroll
      for (int n = 0; n < tiles_n; ++n) {
        float* at = shared + (warp_row() + m * 16 + lane / 4) * pitch + warp_column() + n * 8 + lane % 4 * 2;
        *reinterpret_cast<float2*>(at) = {sums[m][n][0], sums[m][n][1]};
        *reinterpret_cast<float2*>(at + 8 * pitch) = {sums[m][n][2], sums[m][n][3]};
      }
    gridDim.z > 1 ? sync_cluster() : __syncthreads();

#pragma unroll
    for (int i = 0, row = own_row; i < passes; ++i, row += rows_at_once) {
      if (row >= end) break;
      Floats total = unpack<T>(bias), part = unpack<T>(residuals[i]);
      const auto add = [&] { SHOAL_EACH_LANE(8) total[_lane] += part[_lane]; };
      const float* own = shared + row * pitch + column;
      add();
      if (gridDim.z == 1) {
        copy_words(&part, reinterpret_cast<const Floats*>(own)), add();
      } else {
#pragma unroll 4
        for (unsigned rank = 0; rank < gridDim.z; ++rank)
          copy_words(&part, reinterpret_cast<const Floats*>(in_block(own, rank))), add();
      }
      *reinterpret_cast<uint4*>(static_cast<T*>(p.y) + place(row)) = pack<T>(p.activate(total));
    }
    if (gridDim.z > 1) {  // the others may still be reading
      __syncwarp();
      sync_cluster();
    }
  }

  static SHOAL_DEVICE void run(const Problem& p) {
    extern __shared__ __align__(128) float shared[];
    const uint32_t base = __cvta_generic_to_shared(shared);
    int row_tile = blockIdx.x;
    const int first_column = p.column_tiles.take(row_tile) * N, first_row = row_tile * M;
    const int first_step = blockIdx.z * p.steps_per_block;
    const int steps = min(p.steps_per_block, ceil_div(p.terms, depth) - first_step);

    if (row_tile == 0)
      for (int line = threadIdx.x; line < steps * N; line += threads)
        if (const int column = first_column + line % N; column < p.columns)
          prefetch_to_l2(static_cast<const T*>(p.w) + column * p.terms + (first_step + line / N) * depth);
    const Loader load(p, first_row, first_column);
    await_inputs();

#pragma unroll 1
    for (int step = 0; step < stages - 1; ++step) {
      if (step < steps) load(p, base + step * stage_bytes, first_step + step);
      commit_copies();
    }
    Sums sums = {};
    for (int step = 0; step < steps; ++step) {
      await_copies<stages - 2>();
      __syncthreads();
      if (const int next = step + stages - 1; next < steps) load(p, base + next % stages * stage_bytes, first_step + next);
      commit_copies();
      const uint32_t stage = base + step % stages * stage_bytes;
      if (const int left = p.terms - (first_step + step) * depth; left >= depth) {
#pragma unroll
        for (int slice = 0; slice < depth / 16; ++slice) multiply(sums, stage, slice);
      } else {
#pragma unroll 1
        for (int slice = 0; slice * 16 < left; ++slice) multiply(sums, stage, slice);
      }
    }
    finish(p, sums, shared, first_row, first_column);
  }
};

template <class Shape> __global__ __launch_bounds__(Shape::threads) void tiled_product(const __grid_constant__ Problem p) {
  Shape::run(p);
}

template <class T, int M, int N, int warps_m, int warps_n, int stages>
void add_tile(std::vector<Candidate>& candidates, Problem p) {
  using Shape = Tile<T, M, N, warps_m, warps_n, stages>;
  if ((M > 32 && p.rows <= M / 2) || (N > 32 && p.columns <= N / 2)) return;
  const cudaDeviceProp& device = device_properties();
  p.column_tiles = ceil_div(p.columns, N);
  const int tiles = ceil_div(p.rows, M) * p.column_tiles.value, steps = ceil_div(p.terms, depth);
  if (M * N <= 64 * 32 && tiles > 16 * device.multiProcessorCount) return;
  for (unsigned split = 1; split <= 8; split *= 2) {
    if (split > 1 && (device.major < 9 || 2 * split > steps || tiles * split > 3 * device.multiProcessorCount)) break;
    p.steps_per_block = ceil_div(steps, split);
    const std::string name = "tiles " + std::to_string(M) + "x" + std::to_string(N) + "/" + std::to_string(split);
    candidates.push_back({name, [=]() -> Launch {
      const size_t bytes = Shape::shared_bytes(p.steps_per_block);
      if (!allow_shared_memory(tiled_product<Shape>, bytes)) return {};
      return [=](cudaStream_t stream, const Operands& t) {
        Problem call = p;
        call.x = t.x.data, call.w = t.w.data, call.bias = t.bias.data, call.residual = t.residual.data, call.y = t.y.data;
        launch(tiled_product<Shape>, dim3(tiles, 1, split), Shape::threads, bytes, stream, call, split);
      };
    }});
  }
}

template <class T> void add_tiles(std::vector<Candidate>& candidates, const Problem& p) {
  add_tile<T, 32, 32, 2, 2, 8>(candidates, p);
  add_tile<T, 64, 32, 2, 2, 6>(candidates, p);
  add_tile<T, 64, 64, 2, 2, 5>(candidates, p);
  add_tile<T, 128, 32, 4, 1, 4>(candidates, p);
  add_tile<T, 128, 64, 4, 2, 4>(candidates, p);
  add_tile<T, 128, 128, 2, 4, 3>(candidates, p);
}

}  // namespace

void add_tiled(std::vector<Candidate>& candidates, const Window& window, const Options& options, const Operands& t) {
  if (device_properties().major < 8) return;
  Problem p{};
  p.columns = t.y.shape[1], p.rows = element_count(t.y) / p.columns, p.terms = element_count(t.w) / p.columns;
  p.channels = t.x.shape[1], p.height = t.x.shape[2], p.width = t.x.shape[3];
  p.kernel_width = window.kernel[1], p.result_height = t.y.shape[2], p.result_width = t.y.shape[3];
  for (int d = 0; d < 2; ++d)
    p.strides[d] = window.strides[d], p.dilations[d] = window.dilations[d], p.pads[d] = window.pads[d];
  p.activate = options;
  t.y.type == Type::float16 ? add_tiles<__half>(candidates, p) : add_tiles<__nv_bfloat16>(candidates, p);
}

}  // namespace shoal::tuned
