// The innermost loop of a float32 or integer matrix product on the CPU, written with the compiler's vectors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#ifdef __AVX__
#include <immintrin.h>
#endif

#pragma GCC visibility push(hidden)
namespace shoal::tiled {

// A tile's sums, a row of weights and one more value must fit into the registers.
#if defined(__AVX512F__)
constexpr int lanes = 16, most_vectors = 4;
#elif defined(__AVX__)
constexpr int lanes = 8, most_vectors = 2;
#else
constexpr int lanes = 4, most_vectors = 2;
#endif
constexpr int most_rows = 6, panel = lanes * most_vectors;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t rounded_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

using Vector = float __attribute__((vector_size(lanes * sizeof(float)), aligned(sizeof(float)), may_alias));

inline Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
inline const Vector& at(const float* address) { return *reinterpret_cast<const Vector*>(address); }

// These touch only the first `count` floats, if that is less than a vector. The other lanes are read as zero.
#if defined(__AVX512F__)
inline __mmask16 first_lanes(int count) { return (1 << std::min(count, lanes)) - 1; }
inline Vector read(const float* from, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void write(float* to, int count, Vector v) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }
#elif defined(__AVX__)
inline __m256i first_lanes(int count) { return __m256i(Vector{0, 1, 2, 3, 4, 5, 6, 7} < float(count)); }
inline Vector read(const float* from, int count) { return count >= lanes ? at(from) : Vector(_mm256_maskload_ps(from, first_lanes(count))); }
inline void write(float* to, int count, Vector v) { count >= lanes ? void(at(to) = v) : _mm256_maskstore_ps(to, first_lanes(count), v); }
#else
inline Vector read(const float* from, int count) {
  Vector v{};
  return count >= lanes ? at(from) : (std::memcpy(&v, from, count * sizeof(float)), v);
}
inline void write(float* to, int count, Vector v) { count >= lanes ? void(at(to) = v) : void(std::memcpy(to, &v, count * sizeof(float))); }
#endif

template <int count> using Lanes [[gnu::vector_size(count * sizeof(float))]] = float;

template <int count = lanes, class Fold> float fold_lanes(Lanes<count> v, Fold fold) {
  if constexpr (count == 2) return fold(v[0], v[1]);
  else {
    Lanes<count / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_lanes<count / 2>(fold(halves[0], halves[1]), fold);
  }
}

// Comparisons with NaN are false, so it passes through.
inline Vector clamp(Vector v, float low, float high) {
  const Vector least = low - Vector{}, most = high - Vector{};
#if defined(__AVX__) && !defined(__AVX512F__)  // GCC would blend, which takes twice as long
  return _mm256_min_ps(most, _mm256_max_ps(least, v));
#else
  v = v < least ? least : v;
  return v > most ? most : v;
#endif
}

using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));
using Words = uint32_t __attribute__((vector_size(sizeof(Vector))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Vector))));

// What a sum's terms are made of.
struct Floats {
  static constexpr int rows = most_rows;  // of a tile
  using Factor = float;  // of the weights, as a program has them
  using Packed = float;
  static Vector load(const float* weights) { return at(weights); }
  static Vector step(Vector sums, const float* value, Vector weights) { return sums + *value * weights; }
  static Vector add(Vector a, Vector b) { return a + b; }
  static Vector finish(Vector sums, float low, float high) { return clamp(sums, low, high); }
};

// The weights stay fp16 or bf16 until they are in a register.
template <bool is_bfloat> struct Halves : Floats {
  using Factor = uint16_t;
  using Packed = uint16_t;
  static Vector load(const uint16_t* weights) {
    uint16_t given __attribute__((vector_size(sizeof(Vector) / 2)));
    std::memcpy(&given, weights, sizeof given);
#if defined(__AVX512F__)
    return is_bfloat ? Vector(Words(_mm512_cvtepu16_epi32(__m256i(given))) << 16) : _mm512_cvtph_ps(__m256i(given));
#elif defined(__F16C__) && defined(__AVX2__)
    return is_bfloat ? Vector(Words(_mm256_cvtepu16_epi32(__m128i(given))) << 16) : _mm256_cvtph_ps(__m128i(given));
#else
    const Words bits = __builtin_convertvector(given, Words) << 16, sign = bits & 0x80000000, rest = (bits ^ sign) >> 3;
    return Vector(is_bfloat ? bits : sign | Words(Vector(rest) * 0x1p112f) | (Words(rest >= 0x0f800000) & 0x7f800000));
#endif
  }
};

// Here each "float" of the factors is two int16, and each of the sums an int32. bytes.h has a faster way for most inputs.
struct Pairs : Floats {
  using Factor = int16_t;
  static Vector step(Vector sums, const float* value, Vector weights) {
    int32_t pair;
    std::memcpy(&pair, value, sizeof pair);
    return step(sums, Vector(pair - Integers{}), weights);
  }
  static Vector step(Vector sums, Vector values, Vector weights) {
    const Integers a = Integers(values), b = Integers(weights);
#if defined(__AVX512VNNI__)
    return Vector(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512BW__)
    return add(sums, Vector(_mm512_madd_epi16(__m512i(a), __m512i(b))));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return add(sums, Vector(_mm256_madd_epi16(__m256i(a), __m256i(b))));
#else
    return add(sums, Vector((a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16)));
#endif
  }
  static Vector add(Vector a, Vector b) { return Vector(Words(a) + Words(b)); }
  static Vector finish(Vector sums, float, float) { return sums; }
};

// result = clamp(rows times weights + bias + addend). Each row is `runs` runs of `length` values, `gap` apart.
struct Tile {
  int64_t runs, length, gap;
  const void* weights;  // for each value, a row of the tile's width in whole vectors
  const float *bias, *addend;  // may be null; the addend lies like the result
  float* result;
  int64_t pitch;
  float low, high;
  const char* wanted;  // memory that will be needed soon, of which a line is fetched for each value
  int wanted_step, last_lanes;  // the latter counts the results in a row's last vector
};

// Runs `tiles` tiles from the row `first` on. `t` is a copy, as stores through its pointers could change the original,
// for all that the compiler knows.
template <class Terms, int rows, int vectors, class Row>
__attribute__((noinline)) void multiply(Tile t, int64_t first, int tiles, Row row) {
  constexpr int vectors_per_line = 16 / lanes;
  for (; tiles > 0; --tiles, first += rows) {
    float* result = t.result + first * t.pitch;
    const float* addend = t.addend ? t.addend + first * t.pitch : nullptr;
    const auto* weights = static_cast<const typename Terms::Packed*>(t.weights);
    const float* values[rows];
    Vector sums[rows][vectors];
#pragma GCC unroll 8
    for (int m = 0; m < rows; ++m) {
      values[m] = row(first + m);
#pragma GCC unroll 8
      for (int n = 0; n < vectors; ++n) {
        sums[m][n] = Vector{};
        if (n % vectors_per_line) continue;
        __builtin_prefetch(result + m * t.pitch + n * lanes, 1, 2);
        if (addend) __builtin_prefetch(addend + m * t.pitch + n * lanes, 0, 2);
      }
    }
    const auto step = [&](auto& to, int64_t k, const auto* from) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int m = 0; m < rows; ++m)
#pragma GCC unroll 8
        for (int n = 0; n < vectors; ++n) to[m][n] = Terms::step(to[m][n], values[m] + k, Terms::load(from + n * lanes));
    };
    for (int64_t run = 0; run < t.runs; ++run) {
      int64_t k = run * t.gap;
      const int64_t end = k + t.length, half = t.length / 2;
      if constexpr (rows <= 2) {  // These wait for memory, which gives more to two streams, and less if asked ahead.
        Vector later[rows][vectors] = {};
        for (const int64_t middle = k + half; k < middle; ++k, weights += vectors * lanes)
          step(sums, k, weights), step(later, k + half, weights + half * vectors * lanes);
        k += half, weights += half * vectors * lanes;
#pragma GCC unroll 16
        for (int i = 0; i < rows * vectors; ++i) sums[i / vectors][i % vectors] = Terms::add(sums[i / vectors][i % vectors], later[i / vectors][i % vectors]);
      }
      for (; k < end; ++k, weights += vectors * lanes, t.wanted += t.wanted_step) __builtin_prefetch(t.wanted, 0, 2), step(sums, k, weights);
    }
#pragma GCC unroll 8
    for (int m = 0; m < rows; ++m)
#pragma GCC unroll 8
      for (int n = 0; n < vectors; ++n) {
        const int count = n < vectors - 1 ? lanes : t.last_lanes;
        if (t.bias) sums[m][n] = Terms::add(sums[m][n], read(t.bias + n * lanes, count));
        if (addend) sums[m][n] = Terms::add(sums[m][n], read(addend + m * t.pitch + n * lanes, count));
        write(result + m * t.pitch + n * lanes, count, Terms::finish(sums[m][n], t.low, t.high));
      }
  }
}

template <class Terms, int rows = Terms::rows, int vectors = most_vectors, class Row>
void multiply_as(int row_count, int vector_count, const Tile& t, int64_t first, int tiles, Row row) {
  if constexpr (rows > 1)
    if (row_count < rows) return multiply_as<Terms, rows - 1, vectors>(row_count, vector_count, t, first, tiles, row);
  if constexpr (vectors > 1)
    if (vector_count < vectors) return multiply_as<Terms, rows, vectors - 1>(row_count, vector_count, t, first, tiles, row);
  if (tiles > 0) multiply<Terms, rows, vectors>(t, first, tiles, row);
}

// Runs `t` for `count` rows, which `row(i)` gives, in tiles of even height. Meanwhile it fetches `wanted` floats from
// `t.wanted`. By default those are as many weights again, since the ones that follow in memory are needed next.
template <class Terms = Floats, class Row> void multiply_rows(Tile t, int count, int width, Row row, int wanted = 0) {
  const int tiles = (count + Terms::rows - 1) / Terms::rows, height = count / tiles, taller = count % tiles;
  const int values = std::max<int>(t.runs * t.length, 1), vectors = ceil_div(width, lanes);
  const int64_t bytes = values * vectors * lanes * sizeof(typename Terms::Packed);
  if (!t.wanted) t.wanted = static_cast<const char*>(t.weights) + bytes, wanted = bytes / sizeof(float);
  t.wanted_step = std::min<int64_t>(64, (wanted * sizeof(float) + tiles * values - 1) / (tiles * values));
  t.last_lanes = width - (vectors - 1) * lanes;
  multiply_as<Terms>(height + 1, vectors, t, 0, taller, row);
  t.wanted += taller * values * t.wanted_step;
  multiply_as<Terms>(height, vectors, t, taller * (height + 1), tiles - taller, row);
}

}  // namespace shoal::tiled
#pragma GCC visibility pop
