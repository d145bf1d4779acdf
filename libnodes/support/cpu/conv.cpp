// Float32 and integer convolutions on the CPU: this chooses their form, and packs the weights for it. Unlike oneDNN's, they
// generate no code for each new size, and fetch the next weights while they compute.
#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "conv_depthwise.h"
#include "conv_direct.h"
#include "conv_few_filters.h"
#include "conv_winograd.h"

namespace shoal::tiled {
namespace {

using namespace convolution;

enum class Form { direct, winograd, bytes, depthwise, few_filters };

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
  const int64_t taps = for_winograd ? 16 : p.taps(), channels = p.group_channels(), terms = taps * channels;
  using Packed = typename Terms::Packed;
  const std::shared_ptr<Packed> result(static_cast<Packed*>(allocate(p.packed_filters() * terms * sizeof(Packed))), release);
#pragma omp parallel for collapse(2)
  for (int64_t n = 0; n < p.panels(); ++n)
    for (int64_t term = 0; term < terms; ++term)
      for (int i = 0, tap = term / channels, first = p.first_of(n), width = p.packed_width_of(n); i < width; ++i) {
        using Factor = typename Terms::Factor;
        constexpr int each = sizeof(Packed) / sizeof(Factor);
        Factor values[each] = {};
        for (int j = 0; j < each && first + i < w.shape[0]; ++j) {
          const Factor* filter = static_cast<Factor*>(w.data) + (first + i) * w.strides[0] + (term % channels * each + j) * w.strides[1];
          const auto weight = [&](int line, int column) {
            return filter[line / w.shape[3] * w.strides[2] + line % w.shape[3] * w.strides[3] + column * w.strides[4]];
          };
          values[j] = for_winograd ? Winograd<Terms>::weight(tap, weight) : weight(tap / w.shape[4], tap % w.shape[4]);
        }
        std::memcpy(result.get() + first * terms + term * width + i, values, sizeof values);
      }
  return result;
}

// The same in bytes, and then the total of each filter. Nothing if a weight does not fit.
std::shared_ptr<void> packed_bytes(const Problem& p, const Tensor& w) {
  const auto wide = packed<Pairs>(p, w, false);
  const int64_t terms = p.taps() * p.group_channels() / 2;
  const std::shared_ptr<float> result(static_cast<float*>(allocate(p.packed_filters() * (terms + 1) * sizeof(float))), release);
  for (int64_t filter = 0, n = 0; filter < p.filters; filter += lanes) {
    n += filter >= p.first_of(n) + p.width_of(n);
    const int64_t first = p.first_of(n), width = p.packed_width_of(n);
    const float* from = static_cast<float*>(wide.get()) + first * 2 * terms + filter - first;
    Vector totals{};
    for (int64_t term = 0; term < terms; ++term, from += 2 * width) {
      if (Quads::any(Quads::misfits(at(from)) | Quads::misfits(at(from + width)))) return {};
      at(result.get() + first * terms + term * width + filter - first) = Quads::of(at(from), at(from + width), totals);
    }
    at(result.get() + p.packed_filters() * terms + filter) = totals;
  }
  return result;
}

// The same for `depthwise`.
template <class Factor> std::shared_ptr<void> packed_by_tap(const Problem& p, const Tensor& w) {
  const std::shared_ptr<Factor> result(static_cast<Factor*>(allocate(tap_pitch(p) * p.taps() * sizeof(Factor))), release);
  std::fill_n(result.get(), tap_pitch(p) * p.taps(), 0);
  Tensor rows = row_major(w);
  for (int d = 2; d < rows.rank; ++d) rows.strides[d] *= tap_pitch(p);
  rows.data = result.get(), rows.type = std::is_integral_v<Factor> ? Type::int16 : Type::float32, rows.strides[0] = 1;
  copy(nullptr, w, rows);
  return result;
}

// The same for `few_filters`.
std::shared_ptr<void> packed_by_filter(const Tensor& w) {
  const std::shared_ptr<void> result(allocate(element_count(w) * sizeof(float)), release);
  Tensor rows = channels_last(w);
  rows.data = result.get(), rows.type = Type::float32;
  copy(nullptr, w, rows);
  return result;
}

// The input's depth, height and width with its padding.
std::array<int64_t, 3> padded_extents(const Problem& p, const Tensor& x, const Tensor& y) {
  const auto extent = [&](int d) { return p.window.pads[d] + x.shape[2 + d] + end_pad(p.window, d, x, y); };
  return {extent(0), extent(1), extent(2)};
}

// Has `p` read a padded copy of its input, with that many `channels`. `fill(from, to)` writes one line, and gives its end.
template <class Fill> float* pad(Problem& p, std::array<int64_t, 3> extents, int64_t channels, Scratch& scratch, Fill fill) {
  const int64_t front = p.window.pads[0], top = p.window.pads[1], left = p.window.pads[2];
  const int64_t depth = extents[0], height = extents[1], width = extents[2], lines = p.batch * depth * height;
  float* padded = static_cast<float*>(scratch.get(Scratch::packed, lines * width * channels * sizeof(float)));
#pragma omp parallel for if (!p.is_small())
  for (int64_t line = 0; line < lines; ++line) {
    float *to = padded + line * width * channels, *end = to + width * channels;
    uint64_t image = line;
    const uint64_t row = take(image, height) - top, layer = take(image, depth) - front;
    if (row < p.height && layer < p.depth)
      to = fill(p.x + ((image * p.depth + layer) * p.height + row) * p.width * p.channels, std::fill_n(to, left * channels, 0.f));
    std::fill(to, end, 0.f);
  }
  p.x = padded, p.depth = depth, p.height = height, p.width = width, p.channels = channels;
  return padded;
}

// Where bytes may have any value, the input becomes bytes as a whole. Gives false if it spans more than those do.
bool in_whole_bytes(Problem p, std::array<int64_t, 3> extents, const float* weights, Scratch& scratch) {
  std::vector<Span> spans(omp_get_max_threads());
  float* bytes = pad(p, extents, p.channels / 2, scratch, [&, count = p.width * p.channels / 2](const float* from, float* to) {
    spans[omp_get_thread_num()].add(low_bytes(from, count, to));
    return to + count;
  });
  Span all;
  for (const Span& one : spans) all.add(one);
  if (all.high - all.low > 255) return false;
  std::vector<float> bias(all.low ? p.packed_filters() : 0);
  if (all.low) {
    const int64_t count = p.batch * p.depth * p.height * p.width * p.channels * sizeof(float);
    uint8_t *const own = reinterpret_cast<uint8_t*>(bytes), start = all.low;
#pragma omp parallel for simd if (parallel : !p.is_small())
    for (int64_t i = 0; i < count; ++i) own[i] -= start;
    const float* totals = weights + p.packed_filters() * p.taps() * p.group_channels();
    for (size_t n = 0; n < bias.size(); n += lanes) at(&bias[n]) = Vector(Words(at(totals + n)) * int(all.low));
    p.bias = bias.data();
  }
  direct<Quads>(p, weights);
  return true;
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

template <class Terms> void dense(Plans& plans, Problem p, const Tensor& x, const Tensor& w, const Tensor& y) {
  const Winograd<Terms> winograd(p);
  using Packed = typename Terms::Packed;
  constexpr bool is_wide = std::is_same_v<Packed, float>;
  const bool is_few = std::is_same_v<Terms, Floats> && has_few_filters(p);
  const bool pays = is_wide && !is_few && winograd.pays(), skips = !pays && !is_few && p.groups == 1 && is_much_padding(p);
  const auto weights = [&] {
    return static_cast<const Packed*>(kept(plans, w, pays ? Form::winograd : Form::direct, [&] { return packed<Terms>(p, w, pays); }));
  };
  const auto as_bytes = [&] { return static_cast<const float*>(kept(plans, w, Form::bytes, [&] { return packed_bytes(p, w); })); };
  const auto extents = padded_extents(p, x, y);
  const bool may_narrow = std::is_same_v<Terms, Pairs> && !skips;
  if (may_narrow && window_width == 255 && p.group_channels() % 2 == 0)
    if (const float* bytes = as_bytes(); bytes && in_whole_bytes(p, extents, bytes, plans.scratch)) return;
  const bool may_clamp = may_narrow && window_width == 128 && !pays && p.groups == 1 && p.channels % ByteRows::unit == 0;
  const auto start = may_clamp ? ByteRows::window_for(p.x, element_count(x) / 2) : std::nullopt;
  const float* bytes = start ? as_bytes() : nullptr;
  if (!pays && !skips && extents != std::array{p.depth, p.height, p.width})
    pad(p, extents, p.channels, plans.scratch, [count = p.width * p.channels](const float* from, float* to) { return std::copy_n(from, count, to); });
  if (bytes) in_bytes(p, *start, bytes, plans.scratch);
  else if (is_few) few_filters(p, static_cast<const float*>(kept(plans, w, Form::few_filters, [&] { return packed_by_filter(w); })));
  else if (skips) tap_by_tap<Terms>(p, weights());
  else if (!pays) direct<Terms>(p, weights());
  else if constexpr (is_wide) winograd.run(weights(), plans.scratch);
}

template <class Terms>
void convolve(Plans& plans, const Window& window, const Options& options, const Tensor& given_x, const Tensor& given_w,
              const Tensor& bias, const Tensor& residual, const Tensor& given_y, const Epilogue& then) {
  Scratch& scratch = plans.scratch;
  const Tensor x = as_volume(scratch.stage(nullptr, Scratch::x, given_x, channels_last(given_x))), w = as_volume(given_w);
  const Tensor result = scratch.room(Scratch::y, given_y, channels_last(given_y)), y = as_volume(result);
  const auto floats = [](const Tensor& t) { return static_cast<float*>(t.data); };
  const bool clips = options.activation == Activation::clip, rectifies = options.activation == Activation::relu;
  constexpr bool is_exact = std::is_same_v<Terms, Pairs>;
  const bool is_dense = w.shape[1] > 1 || (!is_exact && x.shape[1] == 1);
  const Problem p{floats(x), floats(scratch.stage(nullptr, Scratch::bias, bias, row_major(bias))),
                  floats(scratch.stage(nullptr, Scratch::residual, residual, channels_last(residual))), floats(y),
                  x.shape[0], x.shape[1] / (is_exact && is_dense ? 2 : 1), x.shape[2], x.shape[3], x.shape[4], y.shape[1], y.shape[2], y.shape[3], y.shape[4],
                  as_volume(window), clips ? float(options.alpha) : rectifies ? 0 : -INFINITY, clips ? float(options.beta) : INFINITY,
                  clips || rectifies ? Options() : options, then, &scratch, is_dense ? x.shape[1] / w.shape[1] : 1};
  using Channels = std::conditional_t<is_exact, IntegerChannels, FloatChannels>;
  using Factor = typename Channels::Factor;
  if (is_dense) dense<Terms>(plans, p, x, w, y);
  else depthwise<Channels>(p, static_cast<const Factor*>(kept(plans, w, Form::depthwise, [&] { return packed_by_tap<Factor>(p, w); })));
  if (y.data != given_y.data) copy(nullptr, result, given_y);
}

}  // namespace

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void conv(Plans& plans, const Window& window, const Options& options, const Tensor& x, const Tensor& w, const Tensor& bias,
          const Tensor& residual, const Tensor& y, const Epilogue& then) {
  if (element_count(x) == 0 || element_count(y) == 0) return without_terms(plans, options, bias, 1, residual, y, then);
  const auto run = w.type == Type::int16      ? convolve<Pairs>
                   : w.type == Type::float16  ? convolve<Halves<false>>
                   : w.type == Type::bfloat16 ? convolve<Halves<true>>
                                              : convolve<Floats>;
  run(plans, window, options, x, w, bias, residual, y, then);
}

}  // namespace shoal::tiled
