// Exact integer products on x86's instructions for bytes, which take four terms where those for int16 take two.
//
// They multiply unsigned by signed bytes. Without VNNI, two products are first added in 16 bits, which saturates unless the
// unsigned factors are at most 128. Nearly all of a quantized activation lies in a window that narrow. So the input is
// clamped to such a window, and what the few others exceed it by is multiplied afterwards.
#pragma once

#include <optional>
#include <vector>

#include "micro_kernel.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled {

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr int window_width = 255;
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
constexpr int window_width = 128;
#else
constexpr int window_width = 0;  // there are no such instructions
#endif

// Here each "float" of the factors has two pairs: the first in its even bytes, and the second in its odd ones.
struct Quads : Pairs {
  static constexpr int rows = lanes == 8 && window_width == 128 ? 4 : most_rows;

  static Vector step(Vector sums, const float* value, Vector weights) {
    int32_t quad;
    std::memcpy(&quad, value, sizeof quad);
    const Integers a = quad - Integers{};
#if defined(__AVX512VNNI__)
    return Vector(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(weights)));
#elif defined(__AVX512BW__)
    return add(sums, Vector(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(a), __m512i(weights)), _mm512_set1_epi16(1))));
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
    return Vector(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(weights)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return add(sums, Vector(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(weights)), _mm256_set1_epi16(1))));
#else
    __builtin_trap();
#endif
  }

  // Has a bit set in each weight that is no signed byte.
  static Words misfits(Vector pair) { return Words(Shorts(pair) + 128) & 0xff00ff00; }
  static bool any(Words bits) {
    uint32_t all = 0;
    for (int i = 0; i < lanes; ++i) all |= bits[i];
    return all;
  }

  // The weights of two pairs without misfits. They are also added to `totals`.
  static Vector of(Vector first, Vector second, Vector& totals) {
    const int16_t ones[2] = {1, 1};
    totals = Pairs::step(totals, reinterpret_cast<const float*>(ones), Vector(Shorts(first) + Shorts(second)));
    return Vector((Shorts(first) & 0xff) | Shorts(second) << 8);
  }
};

// The least and the greatest of some integers and zero.
struct alignas(64) Span {
  int16_t low = 0, high = 0;

  void add(const Span& other) { low = std::min(low, other.low), high = std::max(high, other.high); }
};

// Writes `count` quads of the lowest bytes of twice as many pairs.
inline Span low_bytes(const float* pairs, int64_t count, float* quads) {
  using Quad = uint32_t __attribute__((may_alias));
  using Wide = uint64_t __attribute__((may_alias, aligned(4)));
  using Factor = int16_t __attribute__((may_alias));
  int16_t low = 0, high = 0;
#pragma omp simd simdlen(lanes)
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t both = reinterpret_cast<const Wide*>(pairs)[i] & 0x00ff00ff00ff00ff;
    reinterpret_cast<Quad*>(quads)[i] = both | both >> 24;
  }
#pragma omp simd simdlen(2 * lanes) reduction(min : low) reduction(max : high)
  for (int64_t i = 0; i < 4 * count; ++i) {
    const int16_t value = reinterpret_cast<const Factor*>(pairs)[i];
    low = value < low ? value : low, high = value > high ? value : high;
  }
  return {low, high};
}

// Rows of an input as bytes, counted from the start of the window.
class ByteRows {
 public:
  // The lengths that it takes, in pairs, are multiples of this.
  static constexpr int unit = 8;

  // The start of a window for `count` pairs, if a sample of them shows that bytes are faster. It holds zero.
  static std::optional<int> window_for(const float* x, int64_t count) {
    constexpr int size = 256, most_outside = size / 12;
    if (!window_width) return {};
    int16_t sample[size][4], low = 0, high = 0;
    for (uint64_t i = 0; i < size; ++i) {
      const double place = uint32_t(i * 0x9e3779b9) * 0x1p-32;  // steps of the golden ratio keep to no channel
      std::memcpy(sample[i], x + int64_t(place * (count / 2)) * 2, sizeof sample[i]);
      for (int16_t value : sample[i]) low = std::min(low, value), high = std::max(high, value);
    }
    const int start = std::max<int>(std::min(-window_width / 2, high - window_width), low);
    int outside = 0;
    for (const auto& quad : sample) outside += std::any_of(quad, quad + 4, [=](int value) { return unsigned(value - start) > window_width; });
    return outside <= most_outside ? std::optional(start) : std::nullopt;
  }

  // Takes `rows` rows of `length` pairs. `memory` has room for half as many floats.
  ByteRows(int start, float* memory, int rows, int64_t length) : start_(start), bytes_(memory), rows_(rows), terms_(length / 2) {}

  // Fills `count` pairs of a row, from its pair `first` on.
  void fill(int row, int64_t first, const float* pairs, int64_t count) {
#ifdef __AVX2__
    const __m256i start = _mm256_set1_epi16(start_), end = _mm256_set1_epi16(start_ + window_width), zero{};
    const __m256i evens = _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0);
    float* to = bytes_ + row * terms_ + first / 2;
    for (int64_t i = 0; i < count; i += unit, to += unit / 2) {
      const __m256i given = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(pairs + i));
      const __m256i clamped = _mm256_min_epi16(_mm256_max_epi16(given, start), end);
      const __m256i inside = _mm256_sub_epi16(clamped, start), excess = _mm256_sub_epi16(given, clamped);
      const __m256i quads = _mm256_or_si256(inside, _mm256_slli_epi16(_mm256_srli_epi64(inside, 32), 8));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(quads, evens)));
      for (int left = 15 ^ _mm256_movemask_pd(__m256d(_mm256_cmpeq_epi64(excess, zero))); left; left &= left - 1) {
        const int quad = __builtin_ctz(left);
        outliers_.push_back({row, int32_t((first + i) / 2 + quad), excess[quad]});
      }
    }
#endif
  }

  // Writes their product with a panel of weights, or adds it. `totals` has the sum of each column of that.
  void multiply(const float* weights, const float* totals, int width, float* result, int64_t pitch, bool adds, bool are_streamed) const {
    alignas(64) float bias[panel];
    for (int n = 0; n < width; n += lanes) at(bias + n) = Vector(Words(at(totals + n)) * start_);
    Tile t{1, terms_, 0, weights, bias, adds ? result : nullptr, result, pitch};
    if (!are_streamed) t.wanted = reinterpret_cast<const char*>(weights);
    multiply_rows<Quads>(t, rows_, width, [x = bytes_, pitch = terms_](int64_t i) { return x + i * pitch; });
    for (const Outlier& one : outliers_)
      for (int n = 0; n < width; n += lanes) {
        const Shorts both = Shorts(at(weights + one.term * rounded_up(width, lanes) + n));
        const float* excess = reinterpret_cast<const float*>(&one.excess);
        const Vector more = Pairs::step(Pairs::step(Vector{}, excess, Vector(both << 8 >> 8)), excess + 1, Vector(both >> 8));
        float* sums = result + one.row * pitch + n;
        write(sums, width - n, Pairs::add(read(sums, width - n), more));
      }
  }

 private:
  struct Outlier {
    int32_t row, term;
    long long excess;  // two pairs
  };

  const int start_;
  float* const bytes_;
  const int rows_;
  const int64_t terms_;
  std::vector<Outlier> outliers_;
};

}  // namespace shoal::tiled
#pragma GCC visibility pop
