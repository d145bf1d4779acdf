// Float32 and integer convolutions on the CPU. Unlike oneDNN's, they generate no code for each new size, and fetch the next weights
// while they compute. A 3x3 kernel takes Winograd's F(2x2, 3x3), which needs 16 products for four results in place of 36.
#include <omp.h>

#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <vector>

#include "bytes.h"
#include "tiled.h"

namespace shoal::tiled {
namespace {

// In floats: the part of the input that a thread keeps in its L2 cache, and the weights that it reads per step.
constexpr int64_t cached_input = 96 << 10, cached_weights = 32 << 10;
constexpr int64_t most_pixels = 240;

// All operands are gapless and channels-last, with three spatial dimensions. A pair of int16 counts as one channel.
struct Problem {
  const float *x, *bias, *residual;
  float* y;
  int64_t batch, channels, depth, height, width, filters, layers, rows, columns;  // the last three are the result's
  Window window;
  float low, high;
  Options curve;  // an activation that does more than clamp

  int64_t pixels() const { return batch * layers * rows * columns; }
  int64_t taps() const { return window.kernel[0] * window.kernel[1] * window.kernel[2]; }
  bool is_small() const { return pixels() * filters * channels * taps() < 1 << 20; }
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

// The values under a window, as sheets of `count` runs that are `gap` apart. Adjacent pixels of a line form one run.
struct Runs {
  int64_t length, count = 1, gap = 0;
  std::vector<int64_t> sheets{0};  // where each starts

  explicit Runs(const Problem& p) : length(p.channels) {
    const int64_t pitches[] = {p.height * p.width * p.channels, p.width * p.channels, p.channels};
    for (int d = 2; d >= 0; --d) {
      const int64_t taps = p.window.kernel[d], step = p.window.dilations[d] * pitches[d], inner = sheets.size();
      if (count == 1 && step == length) length *= taps;
      else if (count == 1) count = taps, gap = step;
      else
        for (int64_t i = inner; i < taps * inner; ++i) sheets.push_back(sheets[i - inner] + step);
    }
  }
};

// Where the windows of `count` pixels of the result start.
void find_windows(const Problem& p, uint64_t first, int64_t count, const float** starts) {
  const int64_t* strides = p.window.strides;
  uint64_t image = first;
  int64_t column = take(image, p.columns), row = take(image, p.rows), layer = take(image, p.layers);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t line = (image * p.depth + layer * strides[0]) * p.height + row * strides[1];
    starts[i] = p.x + (line * p.width + column * strides[2]) * p.channels;
    if (++column == p.columns) column = 0, ++row;
    if (row == p.rows) row = 0, ++layer;
    if (layer == p.layers) layer = 0, ++image;
  }
}

// `p` has no padding.
template <class Terms> void direct(const Problem& p, const typename Terms::Packed* weights) {
  const Runs runs(p);
  const int64_t* strides = p.window.strides;
  const int64_t length = runs.length, lines = runs.count * runs.sheets.size(), terms = lines * length;
  const int64_t step = cached_weights / panel, lines_at_once = std::max<int64_t>(step / length, 1);
  const int64_t part = ceil_div(length, ceil_div(length, step));
  // Few weights stay in the cache by themselves. If they narrow the input, its next block is what to fetch.
  const bool streams = lines * strides[0] * strides[1] * strides[2] == 1 && p.filters <= p.channels &&
                       terms * p.filters <= cached_weights;
  const int64_t most = std::clamp<int64_t>(cached_input / (streams ? 2 : 1) / p.channels, 60, most_pixels);
  share_out(p, p.pixels(), most, [&](int64_t first, int64_t count, int64_t begin, int64_t end) {
    const float* starts[most_pixels];
    const int64_t share = count * p.channels / (end - begin);
    find_windows(p, first, count, starts);
    for (int64_t n = begin; n < end; apply_curve(p, first, count, n++))
      for (int64_t line = 0, taken; line < lines; line += taken) {
        const int64_t run = line % runs.count, origin = runs.sheets[line / runs.count] + run * runs.gap;
        taken = std::min(lines_at_once, runs.count - run);
        for (int64_t k = 0; k < length; k += part) {
          const int64_t place = first * p.filters + n * panel;
          Tile t{taken, std::min(part, length - k), runs.gap};
          t.weights = weights + n * panel * terms + (line * length + k) * p.width_of(n);
          t.result = p.y + place, t.pitch = p.filters;
          t.addend = line + k > 0 ? t.result : p.residual ? p.residual + place : nullptr;
          const bool is_last = line + t.runs == lines && k + t.length == length;
          t.bias = is_last && p.bias ? p.bias + n * panel : nullptr;
          t.low = is_last ? p.low : -INFINITY, t.high = is_last ? p.high : INFINITY;
          if (streams) t.wanted = reinterpret_cast<const char*>(starts[0] + count * p.channels + (n - begin) * share);
          const auto start = [&starts, offset = origin + k](int64_t i) { return starts[i] + offset; };
          multiply_rows<Terms>(t, count, p.width_of(n), start, share);
        }
      }
  });
}

// `p` has no padding. The totals of the filters follow their `weights`.
void in_bytes(const Problem& p, int start, const float* weights, Scratch& scratch) {
  const Runs runs(p);
  const int64_t pairs = p.taps() * p.channels, terms = pairs / 2;
  const int64_t most = std::clamp<int64_t>(cached_input / 2 / terms, 60, most_pixels);
  float* memory = static_cast<float*>(scratch.get(Scratch::workspace, omp_get_max_threads() * most * terms * sizeof(float)));
  share_out(p, p.pixels(), most, [&](int64_t first, int64_t count, int64_t begin, int64_t end) {
    const float* starts[most_pixels];
    find_windows(p, first, count, starts);
    ByteRows x(start, memory + omp_get_thread_num() * most * terms, count, pairs);
    for (int64_t i = 0; i < count; ++i)
      for (int64_t place = 0; const int64_t sheet : runs.sheets)
        for (int64_t run = 0; run < runs.count; ++run, place += runs.length) x.fill(i, place, starts[i] + sheet + run * runs.gap, runs.length);
    for (int64_t n = begin; n < end; ++n)
      x.multiply(weights + n * panel * terms, weights + p.filters * terms + n * panel, p.width_of(n),
                 p.y + first * p.filters + n * panel, p.filters, false, true);
  });
}

// A patch gives 2x2 results from 4x4 pixels. Each of its 16 points is a matrix product over the channels.
// For integers the weights are four times as large, which makes them whole, and so it is exact.
template <class Terms> class Winograd {
  static constexpr bool is_exact = std::is_same_v<Terms, Pairs>;
  using Factors = std::conditional_t<is_exact, Shorts, Vector>;
  using Sums = std::conditional_t<is_exact, Words, Vector>;

 public:
  explicit Winograd(const Problem& p) : p_(p), across_(ceil_div(p.columns, 2)), down_(ceil_div(p.rows, 2)) {}

  // With few patches, reading the larger weights costs more than the products save.
  bool pays() const {
    const Window& w = p_.window;
    if (p_.depth * p_.layers * w.kernel[0] != 1 || w.pads[0] != 0) return false;
    for (int d = 1; d < 3; ++d)
      if (w.kernel[d] != 3 || w.strides[d] != 1 || w.dilations[d] != 1) return false;
    constexpr int most_channels = is_exact ? INT32_MAX / (4 * 18 * 255 * 255) : 1024;
    return p_.channels % lanes == 0 && 32 <= p_.channels && p_.channels <= most_channels && patches() >= 32;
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
    share_out(p_, patches(), most, [&](int64_t first, int64_t count, int64_t begin, int64_t end) {
      float *points = memory + omp_get_thread_num() * room, *products = points + 16 * in_step;
      for (int64_t i = 0; i < count; ++i) spread(first + i, points + i * p_.channels, in_step);
      for (int64_t n = begin; n < end; ++n) {
        for (int point = 0; point < 16; ++point) {
          const float* own = weights + (n * panel * 16 + point * p_.width_of(n)) * p_.channels;
          const Tile t{1, p_.channels, 0, own, nullptr, nullptr, products + point * out_step, panel, -INFINITY, INFINITY};
          multiply_rows<Terms>(t, count, p_.width_of(n), [start = points + point * in_step, step = p_.channels](int64_t i) { return start + i * step; });
        }
        for (int64_t i = 0; i < count; ++i) gather(first + i, products + i * panel, out_step, n);
      }
    });
  }

 private:
  int64_t patches() const { return p_.batch * down_ * across_; }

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
        const auto pixel = [&](int i) { return Factors(at(pixels[4 * i + j] + c)); };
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

  void gather(uint64_t patch, const float* products, int64_t step, int64_t n) const {
    const Problem p = p_;
    const int64_t left = 2 * take(patch, across_), top = 2 * take(patch, down_);
    for (int c = 0; c < p.width_of(n); c += lanes) {
      Sums v[2][4];
      for (int j = 0; j < 4; ++j) {
        const auto point = [&](int i) { return Sums(at(products + (4 * i + j) * step + c)); };
        v[0][j] = point(0) + point(1) + point(2), v[1][j] = point(1) - point(2) - point(3);
      }
      for (int i = 0; i < 2; ++i)
        for (int j = 0; j < 2; ++j) {
          if (top + i >= p.rows || left + j >= p.columns) continue;
          const int64_t filter = n * panel + c, place = ((patch * p.rows + top + i) * p.columns + left + j) * p.filters + filter;
          Vector sum = Vector(j ? v[i][1] - v[i][2] - v[i][3] : v[i][0] + v[i][1] + v[i][2]);
          if constexpr (is_exact) sum = Vector(Integers(sum) >> 2);
          if (p.bias) sum += at(p.bias + filter);
          if (p.residual) sum += at(p.residual + place);
          at(p.y + place) = Terms::finish(sum, p.low, p.high);
        }
    }
    for (int64_t row = top; row < std::min(top + 2, p.rows); ++row)
      apply_curve(p, (patch * p.rows + row) * p.columns + left, std::min<int64_t>(2, p.columns - left), n);
  }

  const Problem& p_;
  const int64_t across_, down_;
};

enum class Form { direct, winograd, bytes };

// What `pack` makes of the weights `w`. Programs' instances share it.
template <class Pack> const void* kept(Plans& plans, const Tensor& w, Form form, Pack pack) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<void>> known;
  const Key key(w.data, w, int(form));
  return plans.weights.get(key, [&] {
    const std::lock_guard lock(mutex);
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<void> found = known[key.bytes()].lock();
    if (!found) known[key.bytes()] = found = pack(), release_pages(w);
    return found;
  }).get();
}

// The weights, a panel of filters after another, with a row for each term.
template <class Terms> std::shared_ptr<void> packed(const Problem& p, const Tensor& w, bool for_winograd) {
  const int64_t taps = for_winograd ? 16 : p.taps(), terms = taps * p.channels;
  using Packed = typename Terms::Packed;
  const std::shared_ptr<Packed> result(static_cast<Packed*>(allocate(p.filters * terms * sizeof(Packed))), release);
#pragma omp parallel for collapse(2)
  for (int64_t n = 0; n < p.panels(); ++n)
    for (int64_t term = 0; term < terms; ++term)
      for (int i = 0, tap = term / p.channels; i < p.width_of(n); ++i) {
        using Factor = typename Terms::Factor;
        constexpr int each = sizeof(Packed) / sizeof(Factor);
        Factor values[each] = {};
        for (int j = 0; j < each && n * panel + i < w.shape[0]; ++j) {
          const Factor* filter = static_cast<Factor*>(w.data) + (n * panel + i) * w.strides[0] + (term % p.channels * each + j) * w.strides[1];
          const auto weight = [&](int line, int column) {
            return filter[line / w.shape[3] * w.strides[2] + line % w.shape[3] * w.strides[3] + column * w.strides[4]];
          };
          values[j] = for_winograd ? Winograd<Terms>::weight(tap, weight) : weight(tap / w.shape[4], tap % w.shape[4]);
        }
        std::memcpy(result.get() + n * panel * terms + term * p.width_of(n) + i, values, sizeof values);
      }
  return result;
}

// The same for `in_bytes`, or nothing if a weight does not fit.
std::shared_ptr<void> packed_bytes(const Problem& p, const Tensor& w) {
  const auto wide = packed<Pairs>(p, w, false);
  const int64_t terms = p.taps() * p.channels / 2;
  const std::shared_ptr<float> result(static_cast<float*>(allocate(p.filters * (terms + 1) * sizeof(float))), release);
  for (int64_t filter = 0; filter < p.filters; filter += lanes) {
    const int64_t first = filter / panel * panel, width = p.width_of(filter / panel);
    const float* from = static_cast<float*>(wide.get()) + first * 2 * terms + filter - first;
    Vector totals{};
    for (int64_t term = 0; term < terms; ++term, from += 2 * width) {
      if (Quads::any(Quads::misfits(at(from)) | Quads::misfits(at(from + width)))) return {};
      at(result.get() + first * terms + term * width + filter - first) = Quads::of(at(from), at(from + width), totals);
    }
    at(result.get() + p.filters * terms + filter) = totals;
  }
  return result;
}

// Copies the input of `p` with its padding, if it has any, and has `p` read that.
void pad(Problem& p, const Tensor& x, const Tensor& y, Scratch& scratch) {
  const int64_t front = p.window.pads[0], top = p.window.pads[1], left = p.window.pads[2];
  const auto extent = [&](int d) { return p.window.pads[d] + x.shape[2 + d] + end_pad(p.window, d, x, y); };
  const int64_t depth = extent(0), height = extent(1), width = extent(2), lines = p.batch * depth * height;
  if (depth == p.depth && height == p.height && width == p.width) return;
  float* padded = static_cast<float*>(scratch.get(Scratch::packed, lines * width * p.channels * sizeof(float)));
#pragma omp parallel for if (!p.is_small())
  for (int64_t line = 0; line < lines; ++line) {
    float *to = padded + line * width * p.channels, *end = to + width * p.channels;
    uint64_t image = line;
    const uint64_t row = take(image, height) - top, layer = take(image, depth) - front;
    if (row < p.height && layer < p.depth)
      to = std::copy_n(p.x + ((image * p.depth + layer) * p.height + row) * p.width * p.channels, p.width * p.channels,
                       std::fill_n(to, left * p.channels, 0.f));
    std::fill(to, end, 0.f);
  }
  p.x = padded, p.depth = depth, p.height = height, p.width = width;
}

// The same with three spatial dimensions, of which the new ones come first.
Tensor as_volume(Tensor t) {
  for (; t.rank < 5; ++t.rank) {
    for (int64_t* own : {t.shape, t.strides}) std::copy_backward(own + 2, own + t.rank, own + t.rank + 1);
    t.shape[2] = 1;
  }
  return t;
}

Window as_volume(Window w) {
  for (; w.rank < 3; ++w.rank) {
    for (int64_t* own : {w.kernel, w.strides, w.dilations, w.pads}) std::copy_backward(own, own + w.rank, own + w.rank + 1);
    w.kernel[0] = w.strides[0] = w.dilations[0] = 1, w.pads[0] = 0;
  }
  return w;
}

// The channels of `given_y` fill whole vectors. Those for which there is no filter become zero.
template <class Terms>
void convolve(Plans& plans, const Window& window, const Options& options, const Tensor& given_x, const Tensor& given_w,
              const Tensor& bias, const Tensor& residual, const Tensor& given_y) {
  Scratch& scratch = plans.scratch;
  const Tensor x = as_volume(scratch.stage(nullptr, Scratch::x, given_x, channels_last(given_x))), w = as_volume(given_w);
  const Tensor result = scratch.room(Scratch::y, given_y, channels_last(given_y)), y = as_volume(result);
  const auto floats = [](const Tensor& t) { return static_cast<float*>(t.data); };
  const bool clips = options.activation == Activation::clip, rectifies = options.activation == Activation::relu;
  Problem p{floats(x), floats(scratch.stage(nullptr, Scratch::bias, bias, row_major(bias))),
            floats(scratch.stage(nullptr, Scratch::residual, residual, channels_last(residual))), floats(y),
            x.shape[0], x.shape[1] / (x.type == Type::int16 ? 2 : 1), x.shape[2], x.shape[3], x.shape[4], y.shape[1], y.shape[2], y.shape[3], y.shape[4],
            as_volume(window), clips ? float(options.alpha) : rectifies ? 0 : -INFINITY, clips ? float(options.beta) : INFINITY,
            clips || rectifies ? Options() : options};
  const Winograd<Terms> winograd(p);
  using Packed = typename Terms::Packed;
  constexpr bool is_wide = std::is_same_v<Packed, float>;
  const bool pays = is_wide && winograd.pays();
  const auto weights = [&] {
    return static_cast<const Packed*>(kept(plans, w, pays ? Form::winograd : Form::direct, [&] { return packed<Terms>(p, w, pays); }));
  };
  const bool may_narrow = std::is_same_v<Terms, Pairs> && !pays && p.channels % ByteRows::unit == 0;
  const auto start = may_narrow ? ByteRows::window_for(p.x, element_count(x) / 2) : std::nullopt;
  const void* bytes = start ? kept(plans, w, Form::bytes, [&] { return packed_bytes(p, w); }) : nullptr;
  if (!pays) pad(p, x, y, scratch);
  if (bytes) in_bytes(p, *start, static_cast<const float*>(bytes), scratch);
  else if (!pays) direct<Terms>(p, weights());
  else if constexpr (is_wide) winograd.run(weights(), scratch);
  if (y.data != given_y.data) copy(nullptr, result, given_y);
}

}  // namespace

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void conv(Plans& plans, const Window& window, const Options& options, const Tensor& x, const Tensor& w, const Tensor& bias,
          const Tensor& residual, const Tensor& y) {
  if (element_count(x) == 0 || element_count(y) == 0) return finish(nullptr, options, {}, bias, 1, residual, y);
  const auto run = w.type == Type::int16      ? convolve<Pairs>
                   : w.type == Type::float16  ? convolve<Halves<false>>
                   : w.type == Type::bfloat16 ? convolve<Halves<true>>
                                              : convolve<Floats>;
  if (y.shape[1] % lanes == 0) return run(plans, window, options, x, w, bias, residual, y);
  Tensor wide = y;
  wide.shape[1] = ceil_div(y.shape[1], lanes) * lanes;
  wide = channels_last(plans.scratch.spare(Scratch::w, wide));  // that role is free, as the weights are packed
  run(plans, window, {}, x, w, {}, {}, wide);
  wide.shape[1] = y.shape[1];
  finish(nullptr, options, wide, bias, 1, residual, y);
}

}  // namespace shoal::tiled
