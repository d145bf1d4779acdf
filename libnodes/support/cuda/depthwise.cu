// A convolution with one square filter for each channel. It is bound by memory, so its epilogue must not be a pass.
#include <map>
#include <memory>

#include "launch.cuh"
#include "tuned.h"

namespace shoal::tuned {
namespace {

constexpr int threads = 128;

struct Problem {
  const void *x, *w, *bias, *residual;  // the weights have their channels innermost
  void* y;
  int items, channels, height, width, result_width;
  int strides[2], pads[2];
  Divisor channel_groups, runs, result_height;
  Activator activate;
};

// A thread computes 8 channels of `run` neighbouring pixels, which share their loads if `stride` is the problem's.
template <class T, int size, int run, int stride>
__global__ __launch_bounds__(threads) void depthwise_convolution(const __grid_constant__ Problem p) {
  int image = blockIdx.x * threads + threadIdx.x;
  const bool exists = image < p.items;
  const int channel = p.channel_groups.take(image) * 8, first = p.runs.take(image) * run, row = p.result_height.take(image);
  const T* w = static_cast<const T*>(p.w) + channel;
  if (blockIdx.x * threads + threadIdx.x < p.channel_groups.value)
    for (int tap = 0; tap < size * size; ++tap) prefetch_to_l2(w + tap * p.channels);
  await_inputs();
  if (!exists) return;

  Floats sums[run];
  const Floats bias = unpack<T>(load_16_bytes(static_cast<const T*>(p.bias) + channel, p.bias));
#pragma unroll
  for (int n = 0; n < run; ++n) sums[n] = bias;
  const int top = row * p.strides[0] - p.pads[0], left = first * p.strides[1] - p.pads[1];
  constexpr int span = (run - 1) * stride + size;
#pragma unroll(size > 3 ? 1 : size)
  for (int i = 0; i < size; ++i) {
    const T* line = static_cast<const T*>(p.x) + ((image * p.height + top + i) * p.width + left) * p.channels + channel;
    uint4 pixels[span];
    Floats weights[size];
#pragma unroll
    for (int j = 0; j < span; ++j)
      pixels[j] = load_16_bytes(line + j * p.channels, unsigned(top + i) < p.height && unsigned(left + j) < p.width);
#pragma unroll
    for (int j = 0; j < size; ++j) weights[j] = unpack<T>(load_16_bytes(w + (i * size + j) * p.channels, true));
#pragma unroll
    for (int j = 0; j < span; ++j) {
      const Floats pixel = unpack<T>(pixels[j]);
#pragma unroll
      for (int n = 0; n < run; ++n)
        if (const int tap = j - n * stride; 0 <= tap && tap < size)
          SHOAL_EACH_LANE(8) sums[n][_lane] += pixel[_lane] * weights[tap][_lane];
    }
  }
#pragma unroll
  for (int n = 0; n < run; ++n) {
    if (first + n >= p.result_width) break;
    const int place = ((image * int(p.result_height.value) + row) * p.result_width + first + n) * p.channels + channel;
    if (p.residual) {
      const Floats residual = unpack<T>(load_16_bytes(static_cast<const T*>(p.residual) + place, true));
      SHOAL_EACH_LANE(8) sums[n][_lane] += residual[_lane];
    }
    *reinterpret_cast<uint4*>(static_cast<T*>(p.y) + place) = pack<T>(p.activate(sums[n]));
  }
}

template <class T, int size, int run, int stride>
void add_form(std::vector<Candidate>& candidates, Problem p, const Operands& given) {
  if (given.w.shape[2] != size || (run > 1 && p.strides[1] != stride)) return;
  p.runs = ceil_div(p.result_width, run);
  p.items = element_count(given.y) / 8 / p.result_width * p.runs.value;
  candidates.push_back({"depthwise " + std::to_string(run), [=]() -> Launch {
    // Layers of one shape share this launch, and each has its own weights.
    return [=, copies = std::map<void*, std::shared_ptr<void>>()](cudaStream_t stream, const Operands& t) mutable {
      std::shared_ptr<void>& packed = copies[t.w.constant ? t.w.data : nullptr];
      if (!packed || !t.w.constant) {
        if (!packed) packed.reset(allocate(element_count(t.w) * sizeof(T)), release);
        Tensor layout = t.w;
        layout.data = packed.get(), layout.strides[0] = 1, layout.strides[3] = p.channels, layout.strides[2] = size * p.channels;
        copy(stream, t.w, layout);
      }
      Problem call = p;
      call.x = t.x.data, call.w = packed.get(), call.bias = t.bias.data, call.residual = t.residual.data, call.y = t.y.data;
      launch(depthwise_convolution<T, size, run, stride>, ceil_div(p.items, threads), threads, 0, stream, call);
    };
  }});
}

template <class T> void add_forms(std::vector<Candidate>& candidates, const Problem& p, const Operands& t) {
  add_form<T, 3, 1, 1>(candidates, p, t), add_form<T, 3, 2, 1>(candidates, p, t), add_form<T, 3, 4, 1>(candidates, p, t);
  add_form<T, 3, 2, 2>(candidates, p, t);
  add_form<T, 5, 1, 1>(candidates, p, t), add_form<T, 5, 4, 1>(candidates, p, t);
  add_form<T, 7, 1, 1>(candidates, p, t), add_form<T, 7, 4, 1>(candidates, p, t);
}

}  // namespace

void add_depthwise(std::vector<Candidate>& candidates, const Window& window, const Options& options, const Operands& t) {
  if (window.kernel[0] != window.kernel[1] || window.dilations[0] != 1 || window.dilations[1] != 1) return;
  Problem p{};
  p.channels = t.x.shape[1], p.height = t.x.shape[2], p.width = t.x.shape[3];
  p.channel_groups = p.channels / 8, p.result_height = t.y.shape[2], p.result_width = t.y.shape[3];
  for (int d = 0; d < 2; ++d) p.strides[d] = window.strides[d], p.pads[d] = window.pads[d];
  p.activate = options;
  t.y.type == Type::float16 ? add_forms<__half>(candidates, p, t) : add_forms<__nv_bfloat16>(candidates, p, t);
}

}  // namespace shoal::tuned
