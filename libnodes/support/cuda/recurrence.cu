// A recurrent layer with one kernel for each step, which takes both directions. A block has 8 units of 32 samples. It
// multiplies the state by those units' weights, and then each thread applies the gates of one unit and sample.
#include "../common/cells.h"
#include "fused.h"
#include "launch.cuh"

namespace shoal::fused {
namespace {

constexpr int threads = 256, warps = threads / 32, units = 8, samples = threads / units;

// All are row-major. `before`, `after` and `memory` have the shape (batch, sides, width).
template <class T> struct Step {
  const T *x, *w, *bias, *start, *running, *before;
  T *after, *y;
  float* memory;
  int64_t step, steps, batch;  // the step -1 only takes in the first states
  int sides, width;
  bool reverse, on_tensor_cores;
};

template <class T, Cell cell> struct Block {
  static constexpr int gates = gates_of(cell);
  using Sums = float[warps][gates][samples][units];

  const Step<T>& p;
  const int first_unit, side;
  const int64_t first_sample;

  SHOAL_DEVICE const T* weights(int gate, int unit) const { return p.w + ((int64_t(side) * gates + gate) * p.width + unit) * p.width; }
  SHOAL_DEVICE const T* state(int64_t sample) const { return p.before + (sample * p.sides + side) * p.width; }

  // Each warp sums its share of the terms. A lane's 8 neighbours serve two instructions, as the order of terms is free.
  SHOAL_DEVICE void multiply_by_warps(Sums& all) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = lane / 4;
    float sums[samples / 16][gates][4] = {};
#pragma unroll 2
    for (int first = warp * 32; first < p.width; first += warps * 32) {
      const int k = first + lane % 4 * 8;
      uint4 b[gates], a[samples / 8];
#pragma unroll
      for (int g = 0; g < gates; ++g) b[g] = load_16_bytes(weights(g, first_unit + row) + k, k < p.width);
#pragma unroll
      for (int m = 0; m < samples / 8; ++m)
        a[m] = load_16_bytes(state(first_sample + m * 8 + row) + k, k < p.width && first_sample + m * 8 + row < p.batch);
#pragma unroll
      for (int m = 0; m < samples / 16; ++m) {
        const uint4 upper = a[2 * m], lower = a[2 * m + 1];
        const uint32_t early[] = {upper.x, lower.x, upper.y, lower.y}, late[] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int g = 0; g < gates; ++g) multiply_add<T>(sums[m][g], early, b[g].x, b[g].y), multiply_add<T>(sums[m][g], late, b[g].z, b[g].w);
      }
    }
#pragma unroll
    for (int n = 0; n < samples / 8 * gates; ++n) {
      const int m = n / gates, g = n % gates;
      *reinterpret_cast<float2*>(&all[warp][g][m * 8 + row][lane % 4 * 2]) = {sums[m / 2][g][m % 2 * 2], sums[m / 2][g][m % 2 * 2 + 1]};
    }
  }

  // Each warp takes one unit, for four samples at a time.
  SHOAL_DEVICE void multiply_by_lanes(Sums& all) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, unit = min(first_unit + warp, p.width - 1);
    for (int first = 0; first < samples && first_sample + first < p.batch; first += 4) {
      float sums[4 * gates] = {};
#pragma unroll 4
      for (int k = lane; k < p.width; k += 32)
#pragma unroll
        for (int n = 0; n < 4 * gates; ++n)
          sums[n] += op::cast<float>(state(op::min(first_sample + first + n / gates, p.batch - 1))[k]) * op::cast<float>(weights(n % gates, unit)[k]);
#pragma unroll
      for (int n = 0; n < 4 * gates; ++n) {
        const float total = fold_team(32, sums[n], [](float a, float b) { return a + b; });
        if (lane == 0) all[0][n % gates][first + n / gates][warp] = total;
      }
    }
  }

  SHOAL_DEVICE void run() const {
    __shared__ __align__(16) Sums all;
    const int unit = first_unit + threadIdx.x % units;
    const int64_t sample = first_sample + threadIdx.x / units, t = side || p.reverse ? p.steps - 1 - p.step : p.step;
    const int64_t at = (sample * p.sides + side) * p.width + unit, count = p.batch * p.sides * p.width;
    const bool is_inside = unit < p.width && sample < p.batch;
    await_inputs();
    float hidden = 0, memory = 0;
    if (p.step < 0) {
      if (!is_inside) return;
      hidden = op::cast<float>(p.start[at]), memory = op::cast<float>(p.start[(cell == Cell::lstm) * count + at]);
    } else {
      float given[gates] = {}, fed[gates] = {}, bias = 0;
      bool is_running = false;
      if (is_inside) {  // these loads travel while the block multiplies
#pragma unroll
        for (int g = 0; g < gates; ++g) given[g] = op::cast<float>(p.x[(t * count + at - unit) * gates + g * p.width + unit]);
        hidden = op::cast<float>(p.before[at]), memory = p.memory[at];
        bias = p.bias ? op::cast<float>(p.bias[side * p.width + unit]) : 0;
        is_running = !p.running || op::cast<float>(p.running[t * p.batch + sample]) != 0;
      }
      if constexpr (sizeof(T) == 2)
        if (p.on_tensor_cores) multiply_by_warps(all);
      if (!p.on_tensor_cores) multiply_by_lanes(all);
      __syncthreads();
      if (!is_inside) return;
#pragma unroll
      for (int n = 0; n < warps * gates; ++n)
        if (n < gates || p.on_tensor_cores) fed[n % gates] += all[n / gates][n % gates][threadIdx.x / units][threadIdx.x % units];
      if (is_running) hidden = advance<cell>(memory, bias, [&](int g) { return given[g]; }, [&](int g) { return fed[g]; });
      p.y[t * count + at] = op::cast<T>(is_running ? hidden : 0.f);
    }
    p.after[at] = op::cast<T>(hidden), p.memory[at] = memory;
    if (p.step < p.steps - 1) return;
    p.y[p.steps * count + at] = op::cast<T>(hidden);
    if (cell == Cell::lstm) p.y[(p.steps + 1) * count + at] = op::cast<T>(memory);
  }
};

template <class T, Cell cell> __global__ __launch_bounds__(threads) void recurrent_step(const __grid_constant__ Step<T> p) {
  const unsigned across = ceil_div(p.width, units);
  Block<T, cell>{p, int(blockIdx.x % across * units), int(blockIdx.y), int64_t(blockIdx.x / across) * samples}.run();
}

template <class T> void run(cudaStream_t stream, const Recurrent& how, const Operands& t, const Tensor& running, Scratch& scratch) {
  const auto data = [](const Tensor& operand) { return static_cast<T*>(operand.data); };
  const int64_t batch = t.y.shape[1], sides = t.y.shape[2], width = t.y.shape[3], count = (batch * sides * width + 7) / 8 * 8;
  float* memory = static_cast<float*>(scratch.get(Scratch::workspace, count * (sizeof(float) + 2 * sizeof(T))));
  T* states = reinterpret_cast<T*>(memory + count);
  Step<T> p{data(t.x), data(t.w), data(t.bias), data(t.residual), data(running), nullptr, nullptr, data(t.y), memory,
            -1, t.x.shape[0], batch, int(sides), int(width), how.reverse,
            sizeof(T) == 2 && width % 8 == 0 && alignment(t.w) == 16 && device_properties().major >= 8};
  void (*kernel)(Step<T>) = nullptr;
  with_cell(how.cell, [&](auto cell) { kernel = recurrent_step<T, decltype(cell)::value>; });
  for (; p.step < p.steps; ++p.step) {
    p.before = p.after, p.after = states + (p.step + 1) % 2 * count;
    launch(kernel, dim3(ceil_div(width, units) * ceil_div(batch, samples), sides), threads, 0, stream, p);
  }
}

}  // namespace

void launch_recurrence(cudaStream_t stream, const Recurrent& how, const Operands& t, const Tensor& running, Scratch& scratch) {
  (t.y.type == Type::float16 ? run<__half> : t.y.type == Type::bfloat16 ? run<__nv_bfloat16> : run<float>)(stream, how, t, running, scratch);
}

}  // namespace shoal::fused
