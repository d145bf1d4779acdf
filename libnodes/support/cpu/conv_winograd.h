// Winograd's F(2x2, 3x3), which needs 16 products for four results in place of 36.
#pragma once

#include "conv_problem.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled::convolution {

// A patch gives 2x2 results from 4x4 pixels. Each of its 16 points is a matrix product over the channels.
// For integers the weights are four times as large, which makes them whole, and so it is exact.
template <class Terms> class Winograd {
  static constexpr bool is_exact = std::is_same_v<Terms, Pairs>;
  using Factors = std::conditional_t<is_exact, Shorts, Vector>;
  using Totals = std::conditional_t<is_exact, Words, Vector>;

 public:
  explicit Winograd(const Problem& p) : p_(p), across_(ceil_div(p.columns, 2)), down_(ceil_div(p.rows, 2)) {}

  // With few patches, reading the larger weights costs more than the products save.
  bool pays() const {
    const Window& w = p_.window;
    if (p_.groups * p_.depth * p_.layers * w.kernel[0] != 1 || w.pads[0] != 0) return false;
    for (int d = 1; d < 3; ++d)
      if (w.kernel[d] != 3 || w.strides[d] != 1 || w.dilations[d] != 1) return false;
    constexpr int most_channels = is_exact ? INT32_MAX / (4 * 18 * 255 * 255) : 1024;
    return 32 <= p_.channels && p_.channels <= most_channels && patches() >= 32;
  }

  // The weight of a point, from a filter's weight at each (line, column).
  template <class Weight> static float weight(int point, Weight at) {
    constexpr double mix[4][3] = {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}};
    double sum = 0;
    for (int i = 0; i < 9; ++i) sum += mix[point / 4][i / 3] * mix[point % 4][i % 3] * at(i / 3, i % 3);
    return is_exact ? 4 * sum : sum;
  }

  void run(const float* weights, Scratch& scratch) const {
    const int64_t most = std::clamp<int64_t>(2 * cached_input / 16 / p_.channels, 24, 54) + 1;
    const int64_t in_step = most * p_.channels + lanes, out_step = most * panel + lanes;  // off the same cache set
    const int64_t room = 16 * (in_step + out_step);
    float* memory = static_cast<float*>(scratch.get(Scratch::workspace, omp_get_max_threads() * room * sizeof(float)));
    share_out(p_, patches(), most, [&](const Problem& own, int64_t first, int64_t count, int64_t begin, int64_t end) {
      float *points = memory + omp_get_thread_num() * room, *products = points + 16 * in_step;
      for (int64_t i = 0; i < count; ++i) spread(first + i, points + i * p_.channels, in_step);
      for (int64_t n = begin; n < end; ++n) {
        for (int point = 0; point < 16; ++point) {
          const float* factors = weights + (n * panel * 16 + point * p_.packed_width_of(n)) * p_.channels;
          const Tile t{1, p_.channels, 0, factors, nullptr, nullptr, products + point * out_step, panel, -INFINITY, INFINITY};
          multiply_rows<Terms>(t, count, p_.packed_width_of(n), [start = points + point * in_step, step = p_.channels](int64_t i) { return start + i * step; });
        }
        for (int64_t i = 0; i < count; ++i) gather(own, first + i, products + i * panel, out_step, n);
      }
    }, false);
  }

 private:
  int64_t patches() const { return p_.batch * down_ * across_; }

  // It writes whole vectors, so up to one past the patch's channels.
  void spread(uint64_t patch, float* points, int64_t step) const {
    static const float zeros[1024] = {};
    const int64_t left = 2 * take(patch, across_) - p_.window.pads[2], top = 2 * take(patch, down_) - p_.window.pads[1];
    const float* pixels[16];
    for (int i = 0; i < 16; ++i) {
      const uint64_t row = top + i / 4, column = left + i % 4;
      pixels[i] = row < p_.height && column < p_.width ? p_.x + ((patch * p_.height + row) * p_.width + column) * p_.channels : zeros;
    }
    for (int64_t c = 0; c < p_.channels; c += lanes) {
      Factors v[4][4];
      for (int j = 0; j < 4; ++j) {
        const auto pixel = [&](int i) { return Factors(read(pixels[4 * i + j] + c, p_.channels - c)); };
        const Factors a = pixel(0), b = pixel(1), d = pixel(2), e = pixel(3);
        v[0][j] = a - d, v[1][j] = b + d, v[2][j] = d - b, v[3][j] = b - e;
      }
      for (int i = 0; i < 4; ++i) {
        float* line = points + 4 * i * step + c;
        at(line) = Vector(v[i][0] - v[i][2]), at(line + step) = Vector(v[i][1] + v[i][2]);
        at(line + 2 * step) = Vector(v[i][2] - v[i][1]), at(line + 3 * step) = Vector(v[i][1] - v[i][3]);
      }
    }
  }

  void gather(const Problem& given, uint64_t patch, const float* products, int64_t step, int64_t n) const {
    const Problem p = given;
    const int64_t left = 2 * take(patch, across_), top = 2 * take(patch, down_);
    for (int c = 0, width = p.width_of(n); c < width; c += lanes) {
      Totals v[2][4];
      for (int j = 0; j < 4; ++j) {
        const auto point = [&](int i) { return Totals(at(products + (4 * i + j) * step + c)); };
        v[0][j] = point(0) + point(1) + point(2), v[1][j] = point(1) - point(2) - point(3);
      }
      for (int i = 0; i < 2; ++i)
        for (int j = 0; j < 2; ++j) {
          if (top + i >= p.rows || left + j >= p.columns) continue;
          const int64_t filter = n * panel + c, place = ((patch * p.rows + top + i) * p.columns + left + j) * p.filters + filter;
          Vector sum = Vector(j ? v[i][1] - v[i][2] - v[i][3] : v[i][0] + v[i][1] + v[i][2]);
          if constexpr (is_exact) sum = Vector(Integers(sum) >> 2);
          if (p.bias) sum += read(p.bias + filter, width - c);
          if (p.residual) sum += read(p.residual + place, width - c);
          write(p.y + place, width - c, Terms::finish(sum, p.low, p.high));
        }
    }
    for (int64_t row = top; row < std::min(top + 2, p.rows); ++row)
      apply_curve(p, (patch * p.rows + row) * p.columns + left, std::min<int64_t>(2, p.columns - left), n);
  }

  const Problem& p_;
  const int64_t across_, down_;
};

}  // namespace shoal::tiled::convolution
#pragma GCC visibility pop
