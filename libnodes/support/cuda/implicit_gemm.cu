// A convolution as a matrix product on the tensor cores: pixels are rows, filters are columns.
//
// The vendors' kernels are faster on large problems. This one wins on small ones, where starting a kernel takes as
// long as running it: it fetches its weights while the kernel before it runs, and splits long sums over a cluster.
// It also takes what they are slow on: groups, and channels that fill no 16 bytes.
#include "launch.cuh"
#include "tuned.h"

namespace shoal::tuned {
namespace {

constexpr int depth = 64;  // of the part of the sum that one stage holds

// Columns and channels are those of a group, which is `blockIdx.y`. In the terms, `channels` are filled up with zeros.
struct Problem : Addresses {
  int rows, columns, terms, groups;
  int height, width, stored_channels;  // of x
  int x_unit, y_unit;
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

  static SHOAL_DEVICE const T* filter(const Problem& p, int column) {
    return static_cast<const T*>(p.w) + int(blockIdx.y * p.columns + column) * p.terms;
  }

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
        start[i] = ((rest * p.height + top[i]) * p.width + left[i]) * p.x_pitch + blockIdx.y * p.stored_channels;
        top[i] = exists ? top[i] : p.height;
      }
    }

    SHOAL_DEVICE void operator()(const Problem& p, uint32_t stage, int step) const {
      const int term = step * depth + chunk * 8;
      int rest = term;
      const int channel = p.channels.take(rest), right = p.kernel_width.take(rest) * p.dilations[1];
      const int down = rest * p.dilations[0], offset = (down * p.width + right) * p.x_pitch + channel;
      const auto each_row = [&](auto copy) {
#pragma unroll
        for (int i = 0; i < M / rows_per_pass; ++i) {
          const bool valid = term < p.terms && unsigned(top[i] + down) < p.height && unsigned(left[i] + right) < p.width;
          copy(stage + swizzled<8>(row + i * rows_per_pass, chunk), static_cast<const T*>(p.x) + (valid ? start[i] + offset : 0), valid);
        }
      };
      if (p.x_unit == 8) each_row([](uint32_t to, const T* from, bool valid) { copy_async(to, from, valid); });
      else each_row([&](uint32_t to, const T* from, bool valid) { copy_in_parts(to, from, valid ? p.stored_channels - channel : 0, p.x_unit); });
#pragma unroll
      for (int i = 0; i < N / rows_per_pass; ++i) {
        const int column = first_column + row + i * rows_per_pass;
        const bool valid = term < p.terms && column < p.columns;
        copy_async(stage + swizzled<8>(M + row + i * rows_per_pass, chunk),
                   filter(p, valid ? column : 0) + (valid ? term : 0), valid);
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
    const int count = p.columns - first_column - column, channel = blockIdx.y * p.columns + first_column + column;

    const uint4 bias = load_halves(static_cast<const T*>(p.bias) + channel, p.bias && end ? count : 0, p.y_unit);
    uint4 residuals[passes];
#pragma unroll
    for (int i = 0, row = own_row; i < passes; ++i, row += rows_at_once)
      residuals[i] = load_halves(static_cast<const T*>(p.residual) + (first_row + row) * p.residual_pitch + channel,
                                 p.residual && row < end ? count : 0, p.y_unit);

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
      store_halves(static_cast<T*>(p.y) + (first_row + row) * p.y_pitch + channel, pack<T>(p.activate(total)), count, p.y_unit);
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
          prefetch_to_l2(filter(p, column) + (first_step + line / N) * depth);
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

// Gives a call's filters with their channels innermost and filled up.
using Filters = std::function<const void*(cudaStream_t, const Tensor&)>;

template <class T, int M, int N, int warps_m, int warps_n, int stages>
void add_tile(std::vector<Candidate>& candidates, Problem p, const Filters& filters) {
  using Shape = Tile<T, M, N, warps_m, warps_n, stages>;
  if ((M > 32 && p.rows <= M / 2) || (N > 32 && p.columns <= N / 2)) return;
  const cudaDeviceProp& device = device_properties();
  p.column_tiles = ceil_div(p.columns, N);
  const int tiles = ceil_div(p.rows, M) * p.column_tiles.value, blocks = tiles * p.groups, steps = ceil_div(p.terms, depth);
  if (M * N <= 64 * 32 && blocks > 16 * device.multiProcessorCount) return;
  for (unsigned split = 1; split <= 8; split *= 2) {
    if (split > 1 && (device.major < 9 || 2 * split > steps || blocks * split > 3 * device.multiProcessorCount)) break;
    p.steps_per_block = ceil_div(steps, split);
    const std::string name = "tiles " + std::to_string(M) + "x" + std::to_string(N) + "/" + std::to_string(split);
    candidates.push_back({name, [=]() -> Launch {
      const size_t bytes = Shape::shared_bytes(p.steps_per_block);
      if (!allow_shared_memory(tiled_product<Shape>, bytes)) return {};
      return [=](cudaStream_t stream, const Operands& t) {
        Problem call = p;
        call.take(t, filters(stream, t.w));
        launch(tiled_product<Shape>, dim3(tiles, p.groups, split), Shape::threads, bytes, stream, call, split);
      };
    }});
  }
}

template <class T> void add_tiles(std::vector<Candidate>& candidates, const Problem& p, const Filters& filters) {
  add_tile<T, 32, 32, 2, 2, 8>(candidates, p, filters);
  add_tile<T, 64, 32, 2, 2, 6>(candidates, p, filters);
  add_tile<T, 64, 64, 2, 2, 5>(candidates, p, filters);
  add_tile<T, 128, 32, 4, 1, 4>(candidates, p, filters);
  add_tile<T, 128, 64, 4, 2, 4>(candidates, p, filters);
  add_tile<T, 128, 128, 2, 4, 3>(candidates, p, filters);
}

}  // namespace

void add_tiled(std::vector<Candidate>& candidates, PackedWeights& packed, const Window& window, const Options& options,
               const Operands& t) {
  Problem p{t};
  p.stored_channels = t.w.shape[1], p.groups = t.x.shape[1] / p.stored_channels, p.columns = t.y.shape[1] / p.groups;
  if (device_properties().major < 8 || p.groups > 65535) return;
  const int64_t channels = ceil_div(p.stored_channels, 8) * 8;
  p.channels = channels, p.rows = element_count(t.y) / t.y.shape[1], p.terms = window.kernel[0] * window.kernel[1] * channels;
  p.height = t.x.shape[2], p.width = t.x.shape[3];
  p.x_unit = common_unit({t.x}, p.stored_channels), p.y_unit = common_unit({t.bias, t.residual, t.y}, p.columns);
  p.kernel_width = window.kernel[1], p.result_height = t.y.shape[2], p.result_width = t.y.shape[3];
  for (int d = 0; d < 2; ++d)
    p.strides[d] = window.strides[d], p.dilations[d] = window.dilations[d], p.pads[d] = window.pads[d];
  p.activate = options;
  // A product's matrix is described as filters only here, so a call gives no more than its address.
  const Filters filters = [=, &packed, form = t.w](cudaStream_t stream, const Tensor& given) {
    Tensor w = form;
    w.data = given.data, w.constant = given.constant;
    return packed(stream, w, {p.terms, 1, window.kernel[1] * channels, channels}, w.shape[0] * p.terms);
  };
  t.y.type == Type::float16 ? add_tiles<__half>(candidates, p, filters) : add_tiles<__nv_bfloat16>(candidates, p, filters);
}

}  // namespace shoal::tuned
