// A convolution with one filter for each channel. It is bound by memory, so its epilogue must not be a pass.
#include "launch.cuh"
#include "tuned.h"

namespace shoal::tuned {
namespace {

constexpr int threads = 128;

struct Problem : Addresses {  // the weights have their channels innermost
  int items, channels, height, width, result_width;
  int kernel[2], strides[2], dilations[2], pads[2];
  Divisor channel_groups, phases, runs, result_height;
  Activator activate;
};

// A thread computes `lanes` channels of `run` pixels, which lie a dilation apart and so share their loads. It takes
// `size` taps of a row at a time, and three rows of three. A run of several pixels needs the problem's `stride`.
template <class T, int lanes, int size, int run, int stride>
__global__ __launch_bounds__(threads) void depthwise_convolution(const __grid_constant__ Problem p) {
  using Stored = typename Word<2 * lanes>::type;
  const auto load = [](const T* address, bool valid) { return valid ? *reinterpret_cast<const Stored*>(address) : Stored{}; };
  int image = blockIdx.x * threads + threadIdx.x;
  const bool exists = image < p.items;
  const int channel = p.channel_groups.take(image) * lanes, phase = p.phases.take(image), gap = p.dilations[1];
  const int first = p.runs.take(image) * run * p.phases.value + phase, row = p.result_height.take(image);
  const T* w = static_cast<const T*>(p.w) + channel;
  if (blockIdx.x * threads + threadIdx.x < p.channel_groups.value)
    for (int tap = 0; tap < p.kernel[0] * p.kernel[1]; ++tap) prefetch_to_l2(w + tap * p.channels);
  await_inputs();
  if (!exists) return;

  Lanes<float, lanes> sums[run];
  const auto bias = unpack<T>(load(static_cast<const T*>(p.bias) + channel, p.bias));
#pragma unroll
  for (int n = 0; n < run; ++n) sums[n] = bias;
  constexpr int span = (run - 1) * stride + size, rows = size == 3 ? 3 : 1;
#pragma unroll 1
  for (int down = 0, right = 0; down < p.kernel[0];) {
#pragma unroll
    for (int i = down; i < down + rows; ++i) {
      const int top = row * p.strides[0] - p.pads[0] + i * p.dilations[0], left = first * p.strides[1] - p.pads[1] + right * gap;
      const T* line = static_cast<const T*>(p.x) + ((image * p.height + top) * p.width + left) * p.x_pitch + channel;
      Stored pixels[span];
      Lanes<float, lanes> weights[size];
#pragma unroll
      for (int j = 0; j < span; ++j)
        pixels[j] = load(line + j * gap * p.x_pitch, unsigned(top) < p.height && unsigned(left + j * gap) < p.width);
#pragma unroll
      for (int j = 0; j < size; ++j) weights[j] = unpack<T>(load(w + (i * p.kernel[1] + right + j) * p.channels, true));
#pragma unroll
      for (int j = 0; j < span; ++j) {
        const auto pixel = unpack<T>(pixels[j]);
#pragma unroll
        for (int n = 0; n < run; ++n)
          if (const int tap = j - n * stride; 0 <= tap && tap < size)
            SHOAL_EACH_LANE(lanes) sums[n][_lane] += pixel[_lane] * weights[tap][_lane];
      }
    }
    if ((right += size) == p.kernel[1]) right = 0, down += rows;
  }
#pragma unroll
  for (int n = 0; n < run; ++n) {
    if (first + n * gap >= p.result_width) break;
    const int pixel = (image * int(p.result_height.value) + row) * p.result_width + first + n * gap;
    if (p.residual) {
      const auto residual = unpack<T>(load(static_cast<const T*>(p.residual) + pixel * p.residual_pitch + channel, true));
      SHOAL_EACH_LANE(lanes) sums[n][_lane] += residual[_lane];
    }
    *reinterpret_cast<Stored*>(static_cast<T*>(p.y) + pixel * p.y_pitch + channel) = pack<T>(p.activate(sums[n]));
  }
}

struct Form {
  void (*kernel)(Problem);
  int lanes, size, run, stride;
};

template <class T, int lanes, int size, int run = 1, int stride = 1>
const Form form{depthwise_convolution<T, lanes, size, run, stride>, lanes, size, run, stride};

// Those for one number of lanes start with the most taps.
template <class T> std::vector<Form> forms() {
  return {form<T, 8, 7, 4>, form<T, 8, 7>,    form<T, 8, 5, 4>,    form<T, 8, 5>,    form<T, 8, 3, 2>, form<T, 8, 3, 2, 2>,
          form<T, 8, 3, 4>, form<T, 8, 3>,    form<T, 8, 1, 4>,    form<T, 8, 1>,    form<T, 4, 7, 7>, form<T, 4, 7>,
          form<T, 4, 5, 7>, form<T, 4, 5>,    form<T, 4, 3, 4>,    form<T, 4, 3, 2, 2>, form<T, 4, 3>, form<T, 4, 1>,
          form<T, 2, 7, 7>, form<T, 2, 7>,    form<T, 2, 5, 7>,    form<T, 2, 5>,    form<T, 2, 3, 7>, form<T, 2, 3, 4, 2>,
          form<T, 2, 3>,    form<T, 2, 1>,    form<T, 1, 3, 7>,    form<T, 1, 3>,    form<T, 1, 1>};
}

}  // namespace

void add_depthwise(std::vector<Candidate>& candidates, PackedWeights& packed, const Window& window, const Options& options,
                   const Operands& given) {
  Problem p{given};
  p.channels = given.x.shape[1], p.height = given.x.shape[2], p.width = given.x.shape[3];
  p.result_height = given.y.shape[2], p.result_width = given.y.shape[3], p.activate = options;
  for (int d = 0; d < 2; ++d)
    p.kernel[d] = window.kernel[d], p.strides[d] = window.strides[d], p.dilations[d] = window.dilations[d], p.pads[d] = window.pads[d];
  const int unit = common_unit({given.x, given.bias, given.residual, given.y}, p.channels);
  int widest = 0;
  for (const Form& f : given.y.type == Type::float16 ? forms<__half>() : forms<__nv_bfloat16>()) {
    const bool fits = p.kernel[1] % f.size == 0 && (f.size != 3 || p.kernel[0] % 3 == 0) && (f.run == 1 || p.strides[1] == f.stride);
    if (!fits || f.lanes > unit || 2 * f.lanes < unit || f.size < widest) continue;
    widest = f.size;
    p.channel_groups = p.channels / f.lanes, p.phases = f.run > 1 ? std::min(p.dilations[1], p.result_width) : 1;
    p.runs = ceil_div(p.result_width, f.run * p.phases.value);
    const int64_t items = given.y.shape[0] * p.result_height.value * p.runs.value * p.phases.value * p.channel_groups.value;
    p.items = items;
    const std::string name = "depthwise " + std::to_string(f.lanes) + "x" + std::to_string(f.run);
    candidates.push_back(always(name, [=, &packed](cudaStream_t stream, const Operands& t) {
      Problem call = p;
      call.take(t, packed(stream, t.w, {1, 0, p.kernel[1] * p.channels, p.channels}, element_count(t.w)));
      launch(f.kernel, ceil_div(p.items, threads), threads, 0, stream, call);
    }));
  }
}

}  // namespace shoal::tuned
