// Softmax on the CPU, a row at a time so that it stays in cache, and each exponential is computed once.
#include <utility>

#include "rows.h"

namespace shoal::rows {
namespace {

// Lanes past the end of a row are -inf, which is never the largest, and has no share.
Vector part_of(const float* x, int count) {
  Vector places;
  for (int i = 0; i < lanes; ++i) places[i] = i;
  return places < float(count) ? tiled::read(x, count) : -INFINITY - Vector{};
}

// A NaN may be lost here, but not in the sum.
float largest(const float* x, int64_t width) {
  Vector even = -INFINITY - Vector{}, odd = even;
  int64_t n = 0;
  for (; n + 2 * lanes <= width; n += 2 * lanes) even = larger(at(x + n), even), odd = larger(at(x + n + lanes), odd);
  for (; n < width; n += lanes) even = larger(part_of(x + n, width - n), even);
  return fold_lanes(larger(even, odd), larger);
}

// Powers are kept that many binary places too large, so that none is subnormal until it is divided by their sum.
constexpr int headroom = 32;

// For an `x` that is not positive.
SHOAL_INLINE Vector raised_exp(Vector x) {
  float values[lanes];
  const auto vanishes = x < -104.f;
  at(values) = vanishes ? Vector{} : x;
#pragma omp simd simdlen(lanes)
  for (int i = 0; i < lanes; ++i) {
    int32_t power;
    const float series = elementary::split_exp(values[i], power);
    values[i] = series * elementary::two_to_the(uint32_t(power) + headroom);
  }
  return vanishes ? Vector{} : at(values);
}

// Gives `visit` each vector of a row, with its place and its length. Long sums are continued as doubles by `flush`.
template <class Visit, class Flush> SHOAL_INLINE void along(const float* x, int64_t width, Visit visit, Flush flush) {
  for (int64_t n = 0; n < width; flush()) {
    const int64_t end = std::min<int64_t>(n + 64 * lanes, width);
    for (; n + lanes <= end; n += lanes) visit(at(x + n), n, lanes);
    if (n < end) visit(part_of(x + n, end - n), n, end - n), n = end;
  }
}

float taken(Vector& sums) { return fold_lanes(std::exchange(sums, Vector{}), std::plus()); }

void shares(const float* x, float* y, int64_t width) {
  const float shift = largest(x, width);
  Vector sums{};
  double total = 0;
  along(x, width, [&](Vector v, int64_t n, int count) { v = raised_exp(v - shift), sums += v, tiled::write(y + n, count, v); }, [&] { total += taken(sums); });
  along(y, width, [&, factor = float(1 / total)](Vector v, int64_t n, int count) { tiled::write(y + n, count, v * factor); }, [] {});
}

// The terms that are 1 are counted apart, so that the tiny ones beside them are not lost.
void logarithms(const float* x, float* y, int64_t width) {
  const float shift = largest(x, width);
  Vector sums{}, ones{};
  double total = 0, count_of_ones = 0;
  const auto add = [&](Vector v, int64_t, int) { v -= shift, ones += v == 0 ? 1 + Vector{} : Vector{}, sums += v == 0 ? Vector{} : raised_exp(v); };
  along(x, width, add, [&] { total += taken(sums), count_of_ones += taken(ones); });
  const float rest = std::log1p(float(count_of_ones - 1 + std::ldexp(total, -headroom)));
  along(x, width, [&](Vector v, int64_t n, int count) { tiled::write(y + n, count, v - shift - rest); }, [] {});
}

}  // namespace

void softmax(Plans& plans, int axis, bool logarithm, const Tensor& given_x, const Tensor& given_y) {
  if (element_count(given_y) == 0) return;
  const Tensor source = moved_last(given_x, axis), target = moved_last(given_y, axis);
  const float* x = static_cast<const float*>(plans.scratch.stage(nullptr, Scratch::x, source, in_float32(source)).data);
  const Tensor room = plans.scratch.room(Scratch::y, target, in_float32(target));
  float* y = static_cast<float*>(room.data);
  const int64_t width = given_x.shape[axis], count = element_count(given_x);
#pragma omp parallel for if (count >= 1 << 14)
  for (int64_t first = 0; first < count; first += width) (logarithm ? logarithms : shares)(x + first, y + first, width);
  if (room.data != target.data) copy(nullptr, room, target);
}

}  // namespace shoal::rows
