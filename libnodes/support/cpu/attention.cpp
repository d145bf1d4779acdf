// Attention on the CPU, a few queries at a time so that their scores stay in cache. Keys that a mask hides from all of
// those queries are skipped, if they lie before or after all others.
#include <omp.h>

#include "rows.h"

namespace shoal::rows {
namespace {

using tiled::panel, tiled::rounded_up, tiled::Tile;

constexpr int64_t most_queries = 48, keys_at_once = 128;
// So few, as in a decoder's step, are not worth packing the keys and values for.
constexpr int64_t few_queries = 8;
// Beside a key with a higher mask, one with this mask has no weight for any plausible score.
constexpr float hiding = -1e30f;

// The start of a row of a tensor of the shape (batch, heads, rows, columns), where sizes of 1 repeat.
float* row_of(const Tensor& t, int64_t batch, int64_t head, int64_t row) {
  const auto offset = [&](int d, int64_t i) { return t.shape[d] == 1 ? 0 : i * t.strides[d]; };
  return static_cast<float*>(t.data) + offset(0, batch) + offset(1, head) + offset(2, row);
}

// Each round interleaves the first half of the rows with the second.
void transpose_square(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  alignas(64) float squares[2][lanes * lanes];
  for (int i = 0; i < lanes; ++i) at(squares[0] + i * lanes) = at(from + i * from_pitch);
  int now = 0;
#pragma GCC unroll 4
  for (int size = 1; size < lanes; size *= 2, now ^= 1)
#pragma omp simd simdlen(lanes)
    for (int i = 0; i < lanes * lanes / 2; ++i)
      squares[now ^ 1][2 * i] = squares[now][i], squares[now ^ 1][2 * i + 1] = squares[now][i + lanes * lanes / 2];
  for (int i = 0; i < lanes; ++i) at(to + i * to_pitch) = at(squares[now] + i * lanes);
}

// Turns whole vectors of scores into weights that are yet to be divided by their sum, which it gives.
float exponentiate(float* scores, const float* end, float largest) {
  const float shift = largest == -INFINITY ? 0 : largest;
  Vector total{};
#pragma GCC unroll 2
  for (; scores < end; scores += lanes) {
    // Weights that are too small to be normal numbers would slow down the product that follows.
#pragma omp simd simdlen(lanes)
    for (int i = 0; i < lanes; ++i) scores[i] = scores[i] - shift < -87.f ? 0.f : elementary::normal_exp(scores[i] - shift);
    total += at(scores);
  }
  return fold_lanes(total, std::plus());
}

bool are_hidden(const float* mask, int count) {
  int seen = 0;
#pragma omp simd reduction(| : seen)
  for (int i = 0; i < count; ++i) seen |= !(mask[i] <= hiding);
  return !seen;
}

struct Problem {
  Scoring scoring;
  Tensor q, k, v, mask, y;

  int64_t keys() const { return k.shape[2]; }
  int64_t line() const { return rounded_up(keys(), lanes); }
  int64_t width() const { return rounded_up(v.shape[3], lanes); }
  // The heads that share their keys count as one, with all of their queries.
  int64_t queries() const { return q.shape[1] / k.shape[1] * q.shape[2]; }
  bool packs() const { return queries() > few_queries || k.shape[3] % lanes || v.shape[3] % lanes; }
  int64_t room() const { return line() * (k.shape[3] + width()) + most_queries * (line() + lanes + width()); }
};

// One thread's memory: the keys and the values of one head, in panels, and the scores and sums of a few queries.
class Head {
 public:
  Head(const Problem& p, float* room)
      : p_(p), depth_(p.k.shape[3]), pitch_(p.line() + lanes), keys_(room), values_(keys_ + p.line() * depth_),
        scores_(values_ + p.line() * p.width()), sums_(scores_ + most_queries * pitch_) {}

  void attend(int64_t batch, int64_t group, int64_t first, int count) {
    const bool packs = p_.packs(), is_new = batch != batch_ || group != group_;
    batch_ = batch, group_ = group;
    if (packs && is_new) pack_keys(), pack_values();
    Query queries[most_queries];
    int64_t begin = p_.keys(), end = 0;
    for (int i = 0; i < count; ++i) {
      const Query& own = queries[i] = query(first + i);
      if (i == 0 || own.mask != queries[i - 1].mask || own.end != queries[i - 1].end) widen(own, begin, end);
    }
    begin = begin / panel * panel;
    packs ? score(queries, count, begin, end) : score_in_place(queries, count, begin, end);
    float largest[most_queries], totals[most_queries];
    for (int i = 0; i < count; ++i) largest[i] = adjust(queries[i], scores_ + i * pitch_, begin, std::min(queries[i].end, end));
    for (int i = 0; i < count; ++i) {
      float *row = scores_ + i * pitch_, *last = row + rounded_up(std::min(queries[i].end, end), lanes);
      totals[i] = exponentiate(row + begin, last, largest[i]);
      for (; last < row + end; last += lanes) at(last) = Vector{};
    }
    packs ? mix(count, begin, end) : mix_in_place(count, begin, end);
    for (int i = 0; i < count; ++i) {
      const float factor = 1 / totals[i], *sums = sums_ + i * p_.width();
      float* y = queries[i].y;
      int64_t n = 0;
      for (; n + lanes <= p_.y.shape[3]; n += lanes) at(y + n) = at(sums + n) * factor;
      for (; n < p_.y.shape[3]; ++n) y[n] = sums[n] * factor;
      if (p_.scoring.gives_zeros(totals[i])) std::fill_n(y, n, 0.f);
    }
  }

 private:
  struct Query {
    const float *q, *mask;
    float* y;
    int64_t end;  // of the keys that a causal mask leaves
  };

  Query query(uint64_t number) const {
    const int64_t row = take(number, p_.q.shape[2]), head = group_ * (p_.q.shape[1] / p_.k.shape[1]) + number;
    return {row_of(p_.q, batch_, head, row), present(p_.mask) ? row_of(p_.mask, batch_, head, row) : nullptr,
            row_of(p_.y, batch_, head, row), p_.scoring.causal ? std::min(row + 1, p_.keys()) : p_.keys()};
  }

  void pack_keys() {
    const int64_t pitch = p_.k.strides[2];
    for (int64_t key = 0; key < p_.keys(); key += lanes) {
      const int64_t start = key / panel * panel, width = std::min<int64_t>(panel, p_.line() - start);
      const int64_t count = std::min<int64_t>(lanes, p_.keys() - key);
      const float* from = row_of(p_.k, batch_, group_, key);
      float* to = keys_ + start * depth_ + key - start;
      int64_t d = 0;
      for (; count == lanes && d + lanes <= depth_; d += lanes) transpose_square(from + d, pitch, to + d * width, width);
      for (; d < depth_; ++d) {
        at(to + d * width) = Vector{};
        for (int64_t i = 0; i < count; ++i) to[d * width + i] = from[i * pitch + d];
      }
    }
  }

  void pack_values() {
    for (int64_t key = 0; key < p_.keys(); ++key)
      for (int64_t column = 0; column < p_.v.shape[3]; column += lanes) {
        const int64_t start = column / panel * panel, width = std::min<int64_t>(panel, p_.width() - start);
        const float* from = row_of(p_.v, batch_, group_, key) + column;
        float* to = values_ + start * p_.line() + key * width + column - start;
        if (column + lanes <= p_.v.shape[3]) at(to) = at(from);
        else at(to) = Vector{}, std::copy_n(from, p_.v.shape[3] - column, to);
      }
  }

  // Has the keys from `begin` to `end` include those that count for a query. If all are hidden, all count.
  void widen(const Query& own, int64_t& begin, int64_t& end) const {
    int64_t low = 0, high = own.end;
    if (own.mask && p_.mask.shape[3] > 1) {
      constexpr int step = 32;
      while (high > step && are_hidden(own.mask + high - step, step)) high -= step;
      while (low + step < high && are_hidden(own.mask + low, step)) low += step;
      if (high - low <= step && are_hidden(own.mask + low, high - low)) low = 0, high = own.end;
    }
    begin = std::min(begin, low), end = std::max(end, high);
  }

  static Tile tile(int64_t terms, const float* weights, float* result, int64_t pitch, bool adds) {
    return {1, terms, 0, weights, nullptr, adds ? result : nullptr, result, pitch, -INFINITY, INFINITY};
  }

  void score(const Query* queries, int count, int64_t begin, int64_t end) const {
    if (depth_ == 0) std::fill_n(scores_, count * pitch_, 0.f);
    for (int64_t key = begin; key < end && depth_ > 0; key += panel)
      tiled::multiply_rows(tile(depth_, keys_ + key * depth_, scores_ + key, pitch_, false), count,
                           std::min<int64_t>(panel, p_.line() - key), [=](int64_t i) { return queries[i].q; });
  }

  void score_in_place(const Query* queries, int count, int64_t begin, int64_t end) const {
    const float* first = row_of(p_.k, batch_, group_, 0);
    for (int64_t key = begin; key < end; key += 4) {
      const float* keys[4];
      for (int j = 0; j < 4; ++j) keys[j] = first + std::min(key + j, end - 1) * p_.k.strides[2];
      for (int i = 0; i < count; ++i) {
        Vector sums[4] = {};
        for (int64_t d = 0; d < depth_; d += lanes)
          for (int j = 0; j < 4; ++j) sums[j] += at(queries[i].q + d) * at(keys[j] + d);
        for (int j = 0; j < 4; ++j) scores_[i * pitch_ + key + j] = fold_lanes(sums[j], std::plus());
      }
    }
  }

  template <int vectors> void mix_columns(const float* weights, int64_t begin, int64_t end, const float* values, float* result) const {
    Vector sums[vectors];
    for (int n = 0; n < vectors; ++n) sums[n] = at(result + n * lanes);
    for (int64_t key = begin; key < end; ++key)
      for (int n = 0; n < vectors; ++n) sums[n] += weights[key] * at(values + key * p_.v.strides[2] + n * lanes);
    for (int n = 0; n < vectors; ++n) at(result + n * lanes) = sums[n];
  }

  void mix_in_place(int count, int64_t begin, int64_t end) const {
    constexpr int vectors = 64 / lanes < 8 ? 4 : 8;
    const float* values = row_of(p_.v, batch_, group_, 0);
    const int64_t width = p_.width(), step = keys_at_once / 2;
    std::fill_n(sums_, count * width, 0.f);
    for (int64_t key = begin; key < end; key += step)
      for (int64_t i = 0, last = std::min(key + step, end); i < count; ++i) {
        int64_t n = 0;
        for (; n + vectors * lanes <= width; n += vectors * lanes) mix_columns<vectors>(scores_ + i * pitch_, key, last, values + n, sums_ + i * width + n);
        for (; n < width; n += lanes) mix_columns<1>(scores_ + i * pitch_, key, last, values + n, sums_ + i * width + n);
      }
  }

  // Scales and masks the scores of a query, up to the end of a vector, and gives the largest.
  float adjust(const Query& own, float* row, int64_t begin, int64_t end) const {
    const float cap = p_.scoring.softcap, inner = cap ? p_.scoring.scale / p_.scoring.softcap : 0;
#pragma omp simd simdlen(lanes)
    for (int64_t n = begin; n < (cap ? end : begin); ++n) row[n] = elementary::tanh(row[n] * inner);
    const float scale = cap ? cap : p_.scoring.scale, *mask = p_.mask.shape[3] > 1 ? own.mask : nullptr;
    const Vector same = (own.mask && !mask ? own.mask[0] : 0.f) - Vector{};
    Vector largest = -INFINITY - Vector{};
    int64_t n = begin;
    for (; n + lanes <= end; n += lanes) largest = larger(at(row + n) = at(row + n) * scale + (mask ? at(mask + n) : same), largest);
    if (n < end) {
      Vector scores = at(row + n) * scale + same, places;
      for (int i = 0; i < lanes; ++i) places[i] = i;
      if (mask) for (int i = 0; i < end - n; ++i) scores[i] += mask[n + i];
      largest = larger(at(row + n) = places < float(end - n) ? scores : -INFINITY - Vector{}, largest);
    }
    return fold_lanes(largest, larger);
  }

  void mix(int count, int64_t begin, int64_t end) const {
    for (int64_t column = 0; column < p_.width(); column += panel)
      for (int64_t key = begin, width = std::min<int64_t>(panel, p_.width() - column); key < end; key += keys_at_once) {
        const float* values = values_ + column * p_.line() + key * width;
        tiled::multiply_rows(tile(std::min(keys_at_once, end - key), values, sums_ + column, p_.width(), key > begin), count,
                             width, [first = scores_ + key, pitch = pitch_](int64_t i) { return first + i * pitch; });
      }
  }

  const Problem& p_;
  const int64_t depth_, pitch_;
  float *const keys_, *const values_, *const scores_, *const sums_;
  int64_t batch_ = -1, group_ = -1;
};

}  // namespace

void attention(Plans& plans, const Scoring& scoring, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
               const Tensor& y) {
  if (element_count(y) == 0 || k.shape[2] == 0) return finish(nullptr, {}, {}, {}, 0, {}, y);
  const auto is_usable = [](const Tensor& t) { return !present(t) || (t.type == Type::float32 && is_matrix(t, -1)); };
  const auto stage = [&](Scratch::Role role, const Tensor& t) {
    return is_usable(t) ? t : plans.scratch.stage(nullptr, role, t, in_float32(t));
  };
  const Problem p{scoring, stage(Scratch::x, q), stage(Scratch::w, k), stage(Scratch::residual, v), stage(Scratch::bias, mask),
                  is_usable(y) ? y : plans.scratch.room(Scratch::y, y, in_float32(y))};
  const int64_t groups = k.shape[1], heads = q.shape[0] * groups, queries = p.queries(), threads = omp_get_max_threads();
  const int64_t wanted = std::min((threads - 1) / heads + 1, (queries - 1) / tiled::most_rows + 1);
  const int64_t blocks = std::max((queries - 1) / most_queries + 1, wanted), room = rounded_up(p.room(), 16);
  float* memory = static_cast<float*>(plans.scratch.get(Scratch::workspace, threads * room * sizeof(float)));
#pragma omp parallel if (heads * queries * p.keys() > 1 << 10)
  {
    Head own(p, memory + omp_get_thread_num() * room);
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t head = 0; head < heads; ++head)
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t first = block * queries / blocks;
        own.attend(head / groups, head % groups, first, (block + 1) * queries / blocks - first);
      }
  }
  if (p.y.data != y.data) copy(nullptr, p.y, y);
}

}  // namespace shoal::rows
