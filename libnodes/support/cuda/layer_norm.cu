// Layer normalization in one pass: a team of threads holds a row in its registers.
#include <bit>

#include "fused.h"
#include "launch.cuh"

namespace shoal::fused {
namespace {

constexpr int threads = 256;

struct Array {
  void* data;
  Type type;

  Array(const Tensor& t) : data(t.data), type(t.type) {}

  SHOAL_DEVICE Floats load(int64_t at, int valid) const {
    if (type == Type::float16) return load_lanes<float, 8>(static_cast<const __half*>(data) + at, valid);
    if (type == Type::bfloat16) return load_lanes<float, 8>(static_cast<const __nv_bfloat16*>(data) + at, valid);
    return load_lanes<float, 8>(static_cast<const float*>(data) + at, valid);
  }

  template <class T> SHOAL_DEVICE void store_as(int64_t at, const Floats& values, int valid) const {
    Lanes<T, 8> rounded;
    SHOAL_EACH_LANE(8) rounded[_lane] = op::cast<T>(values[_lane]);
    store_lanes(static_cast<T*>(data) + at, rounded, valid);
  }

  SHOAL_DEVICE void store(int64_t at, const Floats& values, int valid) const {
    if (type == Type::float16) store_as<__half>(at, values, valid);
    else if (type == Type::bfloat16) store_as<__nv_bfloat16>(at, values, valid);
    else store_as<float>(at, values, valid);
  }
};

struct Problem {
  Array x, scale, bias, y;
  int64_t rows;
  int width;
  float epsilon;
  bool centered;
  int team;  // of a kernel that has none of its own: a power of two, up to a warp
};

// Each thread holds `held` runs of 8 elements. If `Half` is not void, x and y have that type and rows are aligned.
template <int own_team, int held, class Half>
__global__ __launch_bounds__(own_team ? own_team : threads) void layer_norm(const __grid_constant__ Problem p) {
  constexpr bool is_plain = !std::is_void_v<Half>;
  const int team = own_team ? own_team : min(p.team, 32);
  const int64_t row = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> (__ffs(team) - 1);
  const auto first = [&](int n) { return (n * team + int(threadIdx.x & (team - 1))) * 8; };
  const auto valid = [&](int n) { return is_plain ? 8 * (first(n) < p.width) : min(p.width - first(n), 8); };
  const auto add = [](float a, float b) { return a + b; };
  if (row == 0)
    for (const Array& weights : {p.scale, p.bias})
      for (int at = threadIdx.x * 128; weights.data && at < p.width * (weights.type == Type::float32 ? 4 : 2); at += team * 128)
        prefetch_to_l2(static_cast<const char*>(weights.data) + at);
  await_inputs();
  if (row >= p.rows) return;

  Floats values[held], scales[held], biases[held];
  uint4 stored[held];
  constexpr bool loads_early = held == 1;  // where rows are few, and waiting is all that takes time
#pragma unroll
  for (int n = 0; n < held; ++n) {
    if constexpr (is_plain) stored[n] = load_16_bytes(static_cast<const Half*>(p.x.data) + row * p.width + first(n), valid(n));
    else values[n] = valid(n) > 0 ? p.x.load(row * p.width + first(n), valid(n)) : Floats{};
  }
  const auto load_weights = [&](int n) {
    if (p.scale.data) scales[n] = p.scale.load(first(n), valid(n));
    if (p.bias.data) biases[n] = p.bias.load(first(n), valid(n));
  };
  if (loads_early && valid(0) > 0) load_weights(0);

  float total = 0, squares = 0;
#pragma unroll
  for (int n = 0; n < held; ++n) {
    if constexpr (is_plain) values[n] = unpack<Half>(stored[n]);
    SHOAL_EACH_LANE(8) total += _lane < valid(n) ? values[n][_lane] : 0;
  }
  const float mean = p.centered ? fold_team(team, total, add) / p.width : 0;
#pragma unroll
  for (int n = 0; n < held; ++n) {
    SHOAL_EACH_LANE(8) values[n][_lane] -= mean;
    SHOAL_EACH_LANE(8) squares += _lane < valid(n) ? values[n][_lane] * values[n][_lane] : 0;
  }
  const float factor = 1 / sqrtf(fold_team(team, squares, add) / p.width + p.epsilon);
#pragma unroll
  for (int n = 0; n < held; ++n) {
    if (valid(n) <= 0) break;
    if (!loads_early) load_weights(n);
    SHOAL_EACH_LANE(8) values[n][_lane] *= factor;
    if (p.scale.data) SHOAL_EACH_LANE(8) values[n][_lane] *= scales[n][_lane];
    if (p.bias.data) SHOAL_EACH_LANE(8) values[n][_lane] += biases[n][_lane];
    if constexpr (is_plain) *reinterpret_cast<uint4*>(static_cast<Half*>(p.y.data) + row * p.width + first(n)) = pack<Half>(values[n]);
    else p.y.store(row * p.width + first(n), values[n], valid(n));
  }
}

template <class Half> void run(cudaStream_t stream, Problem p) {
  const auto team_for = [&](int held) { return int(std::bit_ceil(unsigned(ceil_div(p.width, 8 * held)))); };
  const auto in_warps = [&](auto kernel, int team) { p.team = team, launch(kernel, ceil_div(p.rows * team, threads), threads, 0, stream, p); };
  const bool are_few = p.rows * p.width <= 1 << 20;
  if (p.width <= (are_few ? 256 : 16)) in_warps(layer_norm<0, 1, Half>, team_for(1));
  else if (p.width <= 1024 && are_few) launch(layer_norm<128, 1, Half>, p.rows, 128, 0, stream, p);
  else if (p.width <= 4096 && p.rows <= 64) launch(layer_norm<512, 1, Half>, p.rows, 512, 0, stream, p);
  else if (p.width <= 768 && (p.width <= 48 || team_for(3) == team_for(4))) in_warps(layer_norm<0, 3, Half>, std::max(team_for(3), 2));
  else if (p.width <= 1024) in_warps(layer_norm<0, 4, Half>, team_for(4));
  else if (p.width <= 4096) launch(layer_norm<128, 4, Half>, p.rows, 128, 0, stream, p);
  else launch(layer_norm<512, 4, Half>, p.rows, 512, 0, stream, p);
}

}  // namespace

void launch_layer_norm(cudaStream_t stream, const Normalization& how, const Tensor& x, const Tensor& scale,
                       const Tensor& bias, const Tensor& y) {
  const int64_t width = how.width(x);
  const Problem p{x, scale, bias, y, element_count(x) / width, int(width), float(how.epsilon), how.centered};
  const bool is_plain = x.type == y.type && width % 8 == 0 && alignment(x) == 16 && alignment(y) == 16;
  if (is_plain && x.type == Type::float16) run<__half>(stream, p);
  else if (is_plain && x.type == Type::bfloat16) run<__nv_bfloat16>(stream, p);
  else run<void>(stream, p);
}

}  // namespace shoal::fused
