// Float32 convolutions on the CPU. Unlike oneDNN's, they fetch the next weights while they compute, and a 3x3 kernel
// takes Winograd's F(2x2, 3x3), which needs 16 products for four results in place of 36.
#include <omp.h>

#include <map>
#include <memory>
#include <mutex>
#include <numeric>

#include "micro_kernel.h"
#include "tiled.h"

namespace shoal::tiled {
namespace {

// In floats: the part of the input that a thread keeps in its L2 cache, and the weights that it reads per step.
constexpr int64_t cached_input = 96 << 10, cached_weights = 32 << 10;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// All operands are gapless and channels-last.
struct Problem {
  const float *x, *bias, *residual;
  float* y;
  int64_t batch, channels, height, width, filters, rows, columns;  // the last two are the result's
  Window window;
  float low, high;
  Options curve;  // an activation that does more than clamp

  bool is_small() const { return batch * rows * columns * filters * channels * window.kernel[0] * window.kernel[1] < 1 << 20; }
  int64_t panels() const { return ceil_div(filters, panel); }
  int width_of(int64_t p) const { return std::min<int64_t>(panel, filters - p * panel); }
};

// Each kind gets a loop of its own, which the compiler can vectorize.
template <Activation kind, Activation... others> void apply_curve_as(const Problem& p, int64_t first, int64_t count, int64_t n) {
  if constexpr (sizeof...(others) > 0)
    if (p.curve.activation != kind) return apply_curve_as<others...>(p, first, count, n);
  const Options known{kind, p.curve.alpha};
  for (int64_t pixel = first; pixel < first + count; ++pixel)
    for (float *values = p.y + pixel * p.filters + n * panel, *end = values + p.width_of(n); values < end; values += lanes) {
#pragma omp simd simdlen(lanes)
      for (int i = 0; i < lanes; ++i) values[i] = activate(values[i], known);
    }
}

// Applies the curve to panel `n` of `count` pixels, while they are still in the cache.
void apply_curve(const Problem& p, int64_t first, int64_t count, int64_t n) {
  using enum Activation;
  if (p.curve.activation != none) apply_curve_as<leaky_relu, sigmoid, tanh, gelu, gelu_tanh, swish, hard_swish>(p, first, count, n);
}

// Calls `work(first item, count, first panel, end panel)` on all threads, for at most `most` items at a time.
template <class Work> void share_out(const Problem& p, int64_t items, int64_t most, Work work) {
  const int64_t threads = p.is_small() ? 1 : omp_get_max_threads(), panels = p.panels();
  int64_t blocks = ceil_div(items, most);
  // Splitting the panels shares out the weights, which is better when they are the larger part.
  int64_t groups = blocks >= 4 * threads ? 1 : std::gcd(panels, threads);
  if (items * groups < most_rows * threads) groups = std::min(panels, threads);  // too few items to give each a tile
  const int64_t rest = threads / groups;
  blocks = std::min(ceil_div(blocks, rest) * rest, items);
#pragma omp parallel for collapse(2) if (threads > 1)
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = items * block / blocks;
      work(first, items * (block + 1) / blocks - first, panels * group / groups, panels * (group + 1) / groups);
    }
}

// `p` has no padding, so each line of a window is one run of values.
void direct(const Problem& p, const float* weights) {
  const int64_t lines = p.window.kernel[0], length = p.window.kernel[1] * p.channels, terms = lines * length;
  const int64_t step = cached_weights / panel, lines_at_once = std::max<int64_t>(step / length, 1);
  const int64_t part = ceil_div(length, ceil_div(length, step)), gap = p.window.dilations[0] * p.width * p.channels;
  constexpr int64_t most_pixels = 240;
  // Few weights stay in the cache by themselves. If they narrow the input, its next block is what to fetch.
  const bool streams = lines * p.window.strides[0] * p.window.strides[1] == 1 && p.filters <= p.channels &&
                       terms * p.filters <= cached_weights;
  const int64_t most = std::clamp<int64_t>(cached_input / (streams ? 2 : 1) / p.channels, 60, most_pixels);
  share_out(p, p.batch * p.rows * p.columns, most, [&](int64_t first, int64_t count, int64_t begin, int64_t end) {
    const float* starts[most_pixels];
    const int64_t share = count * p.channels / (end - begin);
    uint64_t image = first;
    int64_t column = take(image, p.columns), row = take(image, p.rows);
    for (int64_t i = 0; i < count; ++i) {
      starts[i] = p.x + ((image * p.height + row * p.window.strides[0]) * p.width + column * p.window.strides[1]) * p.channels;
      if (++column == p.columns) column = 0, ++row;
      if (row == p.rows) row = 0, ++image;
    }
    for (int64_t n = begin; n < end; apply_curve(p, first, count, n++))
      for (int64_t line = 0; line < lines; line += lines_at_once)
        for (int64_t k = 0; k < length; k += part) {
          const int64_t place = first * p.filters + n * panel;
          Tile t{std::min(lines_at_once, lines - line), std::min(part, length - k), gap};
          t.weights = weights + n * panel * terms + (line * length + k) * p.width_of(n);
          t.result = p.y + place, t.pitch = p.filters;
          t.addend = line + k > 0 ? t.result : p.residual ? p.residual + place : nullptr;
          const bool is_last = line + t.runs == lines && k + t.length == length;
          t.bias = is_last && p.bias ? p.bias + n * panel : nullptr;
          t.low = is_last ? p.low : -INFINITY, t.high = is_last ? p.high : INFINITY;
          if (streams) t.wanted = reinterpret_cast<const char*>(starts[0] + count * p.channels + (n - begin) * share);
          const auto start = [&starts, offset = line * gap + k](int64_t i) { return starts[i] + offset; };
          multiply_rows(t, count, p.width_of(n), start, share);
        }
  });
}

// A patch gives 2x2 results from 4x4 pixels. Each of its 16 points is a matrix product over the channels.
class Winograd {
 public:
  explicit Winograd(const Problem& p) : p_(p), across_(ceil_div(p.columns, 2)), down_(ceil_div(p.rows, 2)) {}

  // With few patches, reading the larger weights costs more than the products save.
  bool pays() const {
    const Window& w = p_.window;
    for (int d = 0; d < 2; ++d)
      if (w.kernel[d] != 3 || w.strides[d] != 1 || w.dilations[d] != 1) return false;
    return p_.channels % lanes == 0 && 32 <= p_.channels && p_.channels <= 1024 && patches() >= 32;
  }

  // The weight of a point, from a filter's weight at each (line, column).
  template <class Weight> static float weight(int point, Weight at) {
    constexpr double mix[4][3] = {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}};
    double sum = 0;
    for (int i = 0; i < 9; ++i) sum += mix[point / 4][i / 3] * mix[point % 4][i % 3] * at(i / 3, i % 3);
    return sum;
  }

  void run(const float* weights, Scratch& scratch) const {
    const int64_t most = std::clamp<int64_t>(2 * cached_input / 16 / p_.channels, 24, 54) + 1;
    const int64_t in_step = most * p_.channels + lanes, out_step = most * panel + lanes;  // off the same cache set
    const int64_t room = 16 * (in_step + out_step);
    float* memory = static_cast<float*>(scratch.get(Scratch::workspace, omp_get_max_threads() * room * sizeof(float)));
    share_out(p_, patches(), most, [&](int64_t first, int64_t count, int64_t begin, int64_t end) {
      float *points = memory + omp_get_thread_num() * room, *products = points + 16 * in_step;
      for (int64_t i = 0; i < count; ++i) spread(first + i, points + i * p_.channels, in_step);
      for (int64_t n = begin; n < end; ++n) {
        for (int point = 0; point < 16; ++point) {
          const float* own = weights + (n * panel * 16 + point * p_.width_of(n)) * p_.channels;
          const Tile t{1, p_.channels, 0, own, nullptr, nullptr, products + point * out_step, panel, -INFINITY, INFINITY};
          multiply_rows(t, count, p_.width_of(n), [start = points + point * in_step, step = p_.channels](int64_t i) { return start + i * step; });
        }
        for (int64_t i = 0; i < count; ++i) gather(first + i, products + i * panel, out_step, n);
      }
    });
  }

 private:
  int64_t patches() const { return p_.batch * down_ * across_; }

  void spread(uint64_t patch, float* points, int64_t step) const {
    static const float zeros[1024] = {};
    const int64_t left = 2 * take(patch, across_) - p_.window.pads[1], top = 2 * take(patch, down_) - p_.window.pads[0];
    const float* pixels[16];
    for (int i = 0; i < 16; ++i) {
      const uint64_t row = top + i / 4, column = left + i % 4;
      pixels[i] = row < p_.height && column < p_.width ? p_.x + ((patch * p_.height + row) * p_.width + column) * p_.channels : zeros;
    }
    for (int64_t c = 0; c < p_.channels; c += lanes) {
      Vector v[4][4];
      for (int j = 0; j < 4; ++j) {
        const Vector a = at(pixels[j] + c), b = at(pixels[4 + j] + c), d = at(pixels[8 + j] + c), e = at(pixels[12 + j] + c);
        v[0][j] = a - d, v[1][j] = b + d, v[2][j] = d - b, v[3][j] = b - e;
      }
      for (int i = 0; i < 4; ++i) {
        float* line = points + 4 * i * step + c;
        at(line) = v[i][0] - v[i][2], at(line + step) = v[i][1] + v[i][2];
        at(line + 2 * step) = v[i][2] - v[i][1], at(line + 3 * step) = v[i][1] - v[i][3];
      }
    }
  }

  void gather(uint64_t patch, const float* products, int64_t step, int64_t n) const {
    const Problem p = p_;
    const int64_t left = 2 * take(patch, across_), top = 2 * take(patch, down_);
    for (int c = 0; c < p.width_of(n); c += lanes) {
      Vector v[2][4];
      for (int j = 0; j < 4; ++j) {
        const auto point = [&](int i) { return at(products + (4 * i + j) * step + c); };
        v[0][j] = point(0) + point(1) + point(2), v[1][j] = point(1) - point(2) - point(3);
      }
      for (int i = 0; i < 2; ++i)
        for (int j = 0; j < 2; ++j) {
          if (top + i >= p.rows || left + j >= p.columns) continue;
          const int64_t filter = n * panel + c, place = ((patch * p.rows + top + i) * p.columns + left + j) * p.filters + filter;
          Vector sum = j ? v[i][1] - v[i][2] - v[i][3] : v[i][0] + v[i][1] + v[i][2];
          if (p.bias) sum += at(p.bias + filter);
          if (p.residual) sum += at(p.residual + place);
          at(p.y + place) = clamp(sum, p.low, p.high);
        }
    }
    for (int64_t row = top; row < std::min(top + 2, p.rows); ++row)
      apply_curve(p, (patch * p.rows + row) * p.columns + left, std::min<int64_t>(2, p.columns - left), n);
  }

  const Problem& p_;
  const int64_t across_, down_;
};

// The weights, a panel of filters after another, with a row for each term. Programs' instances share them.
std::shared_ptr<float> packed(const Problem& p, const Tensor& w, bool for_winograd) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<float>> known;
  const std::lock_guard lock(mutex);
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<float>& entry = known[Key(w.data, w, for_winograd).bytes()];
  if (auto found = entry.lock()) return found;

  const int64_t taps = for_winograd ? 16 : w.shape[2] * w.shape[3], terms = taps * p.channels;
  const std::shared_ptr<float> result(static_cast<float*>(allocate(p.filters * terms * sizeof(float))), release);
#pragma omp parallel for collapse(2)
  for (int64_t n = 0; n < p.panels(); ++n)
    for (int64_t term = 0; term < terms; ++term)
      for (int i = 0, tap = term / p.channels; i < p.width_of(n); ++i) {
        const float* filter = static_cast<float*>(w.data) + (n * panel + i) * w.strides[0] + term % p.channels * w.strides[1];
        const auto weight = [&](int line, int column) { return filter[line * w.strides[2] + column * w.strides[3]]; };
        result.get()[n * panel * terms + term * p.width_of(n) + i] =
            for_winograd ? Winograd::weight(tap, weight) : weight(tap / w.shape[3], tap % w.shape[3]);
      }
  entry = result;
  release_pages(w);
  return result;
}

// Copies the input of `p` with its padding, if it has any, and has `p` read that.
void pad(Problem& p, const Tensor& x, const Tensor& y, Scratch& scratch) {
  const int64_t top = p.window.pads[0], left = p.window.pads[1];
  const int64_t height = top + p.height + end_pad(p.window, 0, x, y), width = left + p.width + end_pad(p.window, 1, x, y);
  if (height == p.height && width == p.width) return;
  float* padded = static_cast<float*>(scratch.get(Scratch::packed, p.batch * height * width * p.channels * sizeof(float)));
#pragma omp parallel for if (!p.is_small())
  for (int64_t line = 0; line < p.batch * height; ++line) {
    float *to = padded + line * width * p.channels, *end = to + width * p.channels;
    if (const uint64_t row = line % height - top; row < p.height)
      to = std::copy_n(p.x + (line / height * p.height + row) * p.width * p.channels, p.width * p.channels,
                       std::fill_n(to, left * p.channels, 0.f));
    std::fill(to, end, 0.f);
  }
  p.x = padded, p.height = height, p.width = width;
}

}  // namespace

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void conv(Plans& plans, const Window& window, const Options& options, const Tensor& given_x, const Tensor& w,
          const Tensor& bias, const Tensor& residual, const Tensor& given_y) {
  if (element_count(given_x) == 0 || element_count(given_y) == 0) return finish(nullptr, options, {}, bias, 1, residual, given_y);
  Scratch& scratch = plans.scratch;
  const Tensor x = scratch.stage(nullptr, Scratch::x, given_x, channels_last(given_x));
  const Tensor y = scratch.room(Scratch::y, given_y, channels_last(given_y));
  const auto floats = [](const Tensor& t) { return static_cast<float*>(t.data); };
  const bool clips = options.activation == Activation::clip, rectifies = options.activation == Activation::relu;
  Problem p{floats(x), floats(scratch.stage(nullptr, Scratch::bias, bias, row_major(bias))),
            floats(scratch.stage(nullptr, Scratch::residual, residual, channels_last(residual))), floats(y),
            x.shape[0], x.shape[1], x.shape[2], x.shape[3], y.shape[1], y.shape[2], y.shape[3], window,
            clips ? float(options.alpha) : rectifies ? 0 : -INFINITY, clips ? float(options.beta) : INFINITY,
            clips || rectifies ? Options() : options};
  const Winograd winograd(p);
  const bool pays = winograd.pays();
  const float* weights = plans.weights.get(Key(w.data, w, pays), [&] { return packed(p, w, pays); }).get();
  if (pays) winograd.run(weights, scratch);
  else pad(p, x, y, scratch), direct(p, weights);
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::tiled
