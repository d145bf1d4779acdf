// Matmuls with weights of 2, 4 or 8 bits on the CPU. The weights are read where they lie, and never unpacked as a whole.
// A few rows meet each word as it streams by. For more, a panel at a time is unpacked into the cache.
#include <omp.h>

#include "bytes.h"
#include "sums.h"

namespace shoal::tiled {
namespace {

template <class T> using Lanes [[gnu::vector_size(lanes * sizeof(T))]] = T;

constexpr int64_t most_streamed_rows = 3, streamed_columns = 1024, unpacked_terms = 256;
// So many rows share an unpacked panel. Their part of the input stays in the L2 cache.
constexpr int64_t rows_at_once = 384, fewest_rows_in_bytes = 8;
// Before an epilogue their sums stay there too, if enough rows are then left to pay for the unpacking.
constexpr int64_t cached_sums = 96 << 10, fewest_rows_at_once = 96;

// `x` and `y` are gapless. An element of `x` is a float or a pair of int16, and rows of `y` fill whole vectors.
struct Problem {
  const float* x;
  float* y;
  int64_t rows, length, pitch;  // the last two are of the rows of `x` and `y`
  int offset;
  Tensor w, offsets, scales;
  Plans& plans;
  Epilogue then;

  int64_t columns() const { return w.shape[2]; }
  const uint32_t* words(int64_t block, int64_t word) const {
    return static_cast<const uint32_t*>(w.data) + block * w.strides[0] + word * w.strides[1];
  }
  // Lanes past the last column get zero.
  template <bool is_whole, class T> Lanes<T> load(const T* row, int64_t column) const {
    Lanes<T> v{};
    std::memcpy(&v, row + column, is_whole ? sizeof v : std::clamp<int64_t>(columns() - column, 0, lanes) * sizeof(T));
    return v;
  }
  template <bool is_whole> Integers offsets_at(int64_t block, int64_t column) const {
    if (!present(offsets)) return offset - Integers{};
    return __builtin_convertvector(load<is_whole>(static_cast<const int16_t*>(offsets.data) + block * offsets.strides[0], column), Integers);
  }
  template <bool is_whole> Vector scales_at(int64_t block, int64_t column) const {
    return load<is_whole>(static_cast<const float*>(scales.data) + block * scales.strides[0], column);
  }
};

template <class Terms, int bits> struct Kernel {
  static constexpr bool is_exact = std::is_same_v<Terms, Pairs>;
  // A word meets `each` elements of `x`. A run of words is short, so that its offset cancels few digits.
  static constexpr int each = (is_exact ? 16 : 32) / bits, run = bits;
  static constexpr uint32_t mask = (1 << bits) - 1;

  static Vector pair(Words word, int i, Integers offsets) {
    return Vector(Shorts(word >> i * bits & mask * 0x10001) + Shorts((Words(offsets) & 0xffff) * 0x10001));
  }

  // Adds some words of one block to `vectors` vectors of a result. A float code stays shifted, which `x` makes up for.
  template <int vectors, bool is_whole>
  static void stream(const Problem& p, int64_t block, int64_t first, int count, int64_t column, const float* x, float total, float* y) {
    Vector sums[vectors][2] = {};
    const uint32_t* words = p.words(block, first);
    for (int j = 0; j < count; ++j, words += p.w.strides[1], x += each) {
#pragma GCC unroll 4
      for (int n = 0; n < vectors; ++n) {
        if (n * lanes % 16 == 0) __builtin_prefetch(words + run * p.w.strides[1] + column + n * lanes, 0, 2);
        const Words word = p.load<is_whole>(words, column + n * lanes);
#pragma GCC unroll 16
        for (int i = 0; i < each; ++i) {
          Vector codes;
          if constexpr (is_exact) codes = Vector(word >> i * bits & mask * 0x10001);
          else codes = __builtin_convertvector(Integers(word >> i % 2 * 16 & mask << i / 2 * bits), Vector);
          sums[n][i % 2] = Terms::step(sums[n][i % 2], x + i, codes);
        }
      }
    }
#pragma GCC unroll 4
    for (int n = 0; n < vectors; ++n, column += lanes) {
      const Vector sum = Terms::add(sums[n][0], sums[n][1]);
      const Integers offsets = p.offsets_at<is_whole>(block, column);
      if constexpr (is_exact) at(y + column) = Terms::add(at(y + column), Terms::add(sum, Vector(offsets * int(total))));
      else at(y + column) += (sum + __builtin_convertvector(offsets, Vector) * total) * p.scales_at<is_whole>(block, column);
    }
  }

  static void stream(const Problem& p, int64_t begin, int64_t end) {
    constexpr int vectors = 4;
    for (int64_t row = 0; row < p.rows; ++row) std::fill_n(p.y + row * p.pitch + begin, ceil_div(end - begin, lanes) * lanes, 0.f);
    for (int64_t block = 0; block < p.w.shape[0]; ++block)
      for (int64_t first = 0; first < p.w.shape[1]; first += run)
        for (int64_t row = 0; row < p.rows; ++row) {
          const int count = std::min<int64_t>(run, p.w.shape[1] - first);
          const float* x = p.x + row * p.length + (block * p.w.shape[1] + first) * each;
          float shifted[run * each], total = 0, *y = p.y + row * p.pitch;
          if constexpr (is_exact) {
            int16_t values[2 * run * each] = {};
            std::memcpy(values, x, count * each * sizeof(float));
            int sum = 0;
            for (int16_t value : values) sum += value;
            total = sum;  // which has under 24 bits
          } else {
#pragma omp simd reduction(+ : total)
            for (int i = 0; i < count * each; ++i) total += x[i], shifted[i] = x[i] / (1 << i % each / 2 * bits);
            x = shifted;
          }
          int64_t column = begin;
          for (; column + vectors * lanes <= end; column += vectors * lanes) stream<vectors, true>(p, block, first, count, column, x, total, y);
          for (; column + lanes <= end; column += lanes) stream<1, true>(p, block, first, count, column, x, total, y);
          if (column < end) stream<1, false>(p, block, first, count, column, x, total, y);
        }
  }

  // With `totals`, it unpacks to bytes.
  template <bool is_whole> static void unpack(const Problem& p, int64_t first, int64_t count, int64_t column, int width, float* to, float* totals) {
    for (int64_t block = first / p.w.shape[1], word = first % p.w.shape[1]; count > 0; ++block, word = 0) {
      const int64_t taken = std::min(count, p.w.shape[1] - word);
      for (int n = 0; n < width; n += lanes) {
        const Integers offsets = p.offsets_at<is_whole>(block, column + n);
        const Vector scales = is_exact ? Vector{} : p.scales_at<is_whole>(block, column + n);
        Vector sums{};
        for (int64_t j = 0; j < taken; ++j) {
          const uint32_t* words = p.words(block, word + j);
          __builtin_prefetch(words + column + n + 2 * panel, 0, 2);
          const Words codes = p.load<is_whole>(words, column + n);
          if (is_exact && totals) {
#pragma GCC unroll 16
            for (int i = 0; i < each; i += 2)
              at(to + (j * each + i) / 2 * width + n) = Quads::of(pair(codes, i, offsets), pair(codes, i + 1, offsets), sums);
            continue;
          }
#pragma GCC unroll 16
          for (int i = 0; i < each; ++i)
            at(to + (j * each + i) * width + n) =
                is_exact ? pair(codes, i, offsets)
                         : __builtin_convertvector(Integers(codes >> (i % 2 * 16 + i / 2 * bits) & mask) + offsets, Vector) * scales;
        }
        if (is_exact && totals) at(totals + n) = Pairs::add(at(totals + n), sums);
      }
      to += taken * each * width / (totals ? 2 : 1), count -= taken;
    }
  }

  static bool are_signed_bytes(const Problem& p) {
    Words misfits{};
    const auto look = [&](Words codes, Integers offsets) {
      for (int i = 0; i < each; ++i) misfits |= Quads::misfits(pair(codes, i, offsets));
    };
    for (int64_t block = 0; block < p.w.shape[0] && !Quads::any(misfits); ++block)
      for (int64_t word = 0; word < p.w.shape[1]; ++word) {
        int64_t column = 0;
        for (; column + lanes <= p.columns(); column += lanes) look(p.load<true>(p.words(block, word), column), p.offsets_at<true>(block, column));
        look(p.load<false>(p.words(block, word), column), p.offsets_at<false>(block, column));
      }
    return !Quads::any(misfits);
  }

  static std::optional<int> window_for(const Problem& p) {
    if (!is_exact || p.rows < fewest_rows_in_bytes || p.length % ByteRows::unit || !p.w.constant) return {};
    const auto start = ByteRows::window_for(p.x, p.rows * p.length);
    const auto check = [&] { return are_signed_bytes(p); };
    return start && p.plans.are_bytes.get(Key(p.w.data, p.w, p.offset, p.offsets.data), check) ? start : std::nullopt;
  }

  static void in_bytes(const Problem& p, int start, float* memory, int64_t first, int64_t count, int64_t begin, int64_t end) {
    alignas(64) float weights[unpacked_terms * panel];
    const int64_t part = ceil_div(p.length / ByteRows::unit, ceil_div(p.length, 2 * unpacked_terms)) * ByteRows::unit;
    for (int64_t k = 0; k < p.length; k += part) {
      const int64_t taken = std::min(part, p.length - k);
      ByteRows x(start, memory, count, taken);
      for (int row = 0; row < count; ++row) x.fill(row, 0, p.x + (first + row) * p.length + k, taken);
      for (int64_t column = begin; column < end; column += panel) {
        const int64_t width = std::min<int64_t>(panel, p.pitch - column);
        alignas(64) float totals[panel] = {};
        (column + width <= p.columns() ? unpack<true> : unpack<false>)(p, k / each, taken / each, column, width, weights, totals);
        x.multiply(weights, totals, width, p.y + first * p.pitch + column, p.pitch, k > 0, false);
      }
    }
  }

  static void in_panels(const Problem& p, int64_t first, int64_t count, int64_t begin, int64_t end) {
    alignas(64) float weights[unpacked_terms * panel];
    const int64_t words = p.length / each, part = ceil_div(words, ceil_div(p.length, unpacked_terms));
    for (int64_t word = 0; word < words; word += part)
      for (int64_t column = begin; column < end; column += panel) {
        const int64_t taken = std::min(part, words - word), width = std::min<int64_t>(panel, p.pitch - column);
        (column + width <= p.columns() ? unpack<true> : unpack<false>)(p, word, taken, column, width, weights, nullptr);
        float* y = p.y + first * p.pitch + column;
        Tile t{1, taken * each, 0, weights, nullptr, word ? y : nullptr, y, p.pitch, -INFINITY, INFINITY};
        t.wanted = reinterpret_cast<const char*>(weights);
        multiply_rows<Terms>(t, count, width, [x = p.x + first * p.length + word * each, pitch = p.length](int64_t i) { return x + i * pitch; });
      }
  }

  static void multiply(const Problem& p) {
    const int64_t threads = p.rows * p.length * p.columns() < 1 << 16 ? 1 : omp_get_max_threads();
    const int64_t panels = ceil_div(p.columns(), panel), cached = cached_sums / p.pitch;
    const bool keeps_sums = p.then && cached >= fewest_rows_at_once && p.rows >= threads * fewest_rows_at_once;
    const int64_t most = keeps_sums ? std::min({cached, rows_at_once, ceil_div(p.rows, threads)}) : rows_at_once;
    const int64_t sides = keeps_sums ? 1 : std::min(panels, threads);
    const bool streams = p.rows <= most_streamed_rows;
    const int64_t groups = streams ? ceil_div(ceil_div(p.columns(), streamed_columns), sides) * sides : sides;
    const int64_t blocks = std::max(ceil_div(p.rows, most), streams ? 1 : std::min(threads / sides, p.rows));
    const Sums sums(p.then, p.y, p.rows, p.pitch, groups == 1 ? most : 0, p.plans.scratch);
    const auto start = window_for(p);
    constexpr int64_t room = rows_at_once * unpacked_terms;
    float* memory = start ? static_cast<float*>(p.plans.scratch.get(Scratch::workspace, threads * room * sizeof(float))) : nullptr;
#pragma omp parallel for collapse(2) if (threads > 1)
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t begin = panels * group / groups * panel, end = std::min(panels * (group + 1) / groups * panel, p.columns());
        const int64_t first = p.rows * block / blocks, count = p.rows * (block + 1) / blocks - first;
        Problem own = p;
        own.y = sums.origin(first);
        if (streams) stream(own, begin, end);
        else if (start) in_bytes(own, *start, memory + omp_get_thread_num() * room, first, count, begin, end);
        else in_panels(own, first, count, begin, end);
        sums.after_block(first, count);
      }
    sums.after_all();
  }
};

template <class Terms> void multiply(const Problem& p, int bits) {
  (bits == 2 ? Kernel<Terms, 2>::multiply : bits == 4 ? Kernel<Terms, 4>::multiply : Kernel<Terms, 8>::multiply)(p);
}

}  // namespace

void quantized_gemm(Plans& plans, int bits, int offset, const Tensor& given_x, const Tensor& w, const Tensor& offsets,
                    const Tensor& scales, const Tensor& given_y, const Epilogue& then) {
  if (element_count(given_x) == 0 || element_count(given_y) == 0) return without_terms(plans, {}, {}, given_y.rank - 1, {}, given_y, then);
  const bool is_exact = given_x.type == Type::int16;
  const int64_t columns = w.shape[2], rows = element_count(given_y) / columns;
  Tensor x = row_major(given_x), y = given_y;
  if (!is_exact) x.type = y.type = Type::float32;
  x = plans.scratch.stage(nullptr, Scratch::x, given_x, x);
  const int64_t pitch = y.shape[y.rank - 1] = rounded_up(columns, lanes);
  y = pitch == columns ? plans.scratch.room(Scratch::y, given_y, row_major(y)) : plans.scratch.spare(Scratch::y, y);
  y.shape[y.rank - 1] = columns;
  const Problem p{static_cast<float*>(x.data), static_cast<float*>(y.data), rows, element_count(x) / rows / (1 + is_exact), pitch, offset, w, offsets, scales, plans, then};
  (is_exact ? multiply<Pairs> : multiply<Floats>)(p, bits);
  if (y.data != given_y.data) copy(nullptr, y, given_y);
}

}  // namespace shoal::tiled
