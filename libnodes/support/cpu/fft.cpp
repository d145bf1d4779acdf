// Fourier transforms on the CPU. Several lines go through Stockham's passes at once, one in each lane of a vector.
#include <bit>
#include <cmath>
#include <complex>
#include <memory>
#include <numbers>
#include <vector>

#include "../common/tensor.h"

namespace shoal::stockham {
namespace {

// A length with a greater prime factor becomes a convolution, by Bluestein's method.
constexpr int largest_radix = 61;
// Longer lines would leave the cache, and are cut into rows and columns.
constexpr int64_t longest_line = 4096;
constexpr int64_t least_for_threads = 1 << 14;
constexpr int vector_bytes = __BIGGEST_ALIGNMENT__;

template <class T> using Numbers = std::vector<std::complex<T>>;

// One complex number of each line.
template <class T> struct Lanes {
  using Vector [[gnu::vector_size(vector_bytes)]] = T;
  static constexpr int count = vector_bytes / sizeof(T);
  Vector re, im;

  Lanes operator+(const Lanes& b) const { return {re + b.re, im + b.im}; }
  Lanes operator-(const Lanes& b) const { return {re - b.re, im - b.im}; }
  Lanes operator*(T b) const { return {re * b, im * b}; }
  Lanes operator*(std::complex<T> w) const { return {re * w.real() - im * w.imag(), re * w.imag() + im * w.real()}; }
  Lanes times_minus_i() const { return {im, -re}; }
};

// The library's product is a call, which looks for infinities.
template <class T> std::complex<T> times(std::complex<T> a, std::complex<T> b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// exp(-2 pi i k / n)
template <class T> std::complex<T> root(int64_t k, int64_t n) {
  return std::complex<T>(std::polar(1., -2 * std::numbers::pi * double(2 * k > n ? k - n : k) / double(n)));
}

int64_t radix_of(int64_t n) {
  if (n % 4 == 0) return 4;
  for (int radix = 2; radix <= largest_radix; ++radix)
    if (n % radix == 0) return radix;
  return n;
}

bool is_smooth(int64_t n) { return n == 1 || (radix_of(n) <= largest_radix && is_smooth(n / radix_of(n))); }

// Turns `step` interleaved transforms of `radix * rest` points into `step * radix` of `rest` points.
template <int fixed, class T>
void pass(int any, int64_t rest, int64_t step, const std::complex<T>* roots, const Lanes<T>* __restrict x,
          Lanes<T>* __restrict y) {
  const int radix = fixed ? fixed : any;
  const int64_t gap = rest * step;
  for (int64_t p = 0; p < rest; ++p)
    for (int64_t q = 0; q < step; ++q) {
      const Lanes<T>* in = x + p * step + q;
      const auto put = [&](int j, const Lanes<T>& sum) {
        y[(p * radix + j) * step + q] = j && p ? sum * roots[p * j * step] : sum;
      };
      if constexpr (fixed == 2) {
        put(0, in[0] + in[gap]), put(1, in[0] - in[gap]);
      } else if constexpr (fixed == 4) {
        const auto a = in[0] + in[2 * gap], b = in[0] - in[2 * gap];
        const auto c = in[gap] + in[3 * gap], d = (in[gap] - in[3 * gap]).times_minus_i();
        put(0, a + c), put(1, b + d), put(2, a - c), put(3, b - d);
      } else {  // inputs k and radix - k share a cosine, and have opposite sines
        Lanes<T> sums[(fixed ? fixed : largest_radix) / 2], differences[(fixed ? fixed : largest_radix) / 2], total = in[0];
        for (int k = 1; 2 * k < radix; ++k) {
          sums[k - 1] = in[k * gap] + in[(radix - k) * gap];
          differences[k - 1] = in[k * gap] - in[(radix - k) * gap];
          total = total + sums[k - 1];
        }
        put(0, total);
        for (int j = 1; 2 * j < radix; ++j) {
          Lanes<T> even = in[0], odd = {};
          for (int k = 1, turn = j; 2 * k < radix; ++k, turn += turn + j < radix ? j : j - radix) {
            even = even + sums[k - 1] * roots[turn * gap].real();
            odd = odd + differences[k - 1] * roots[turn * gap].imag();
          }
          put(j, even - odd.times_minus_i()), put(radix - j, even + odd.times_minus_i());
        }
      }
    }
}

// The forward transform of `x`, which ends up there or in `spare`.
template <class T> Lanes<T>* passes(int64_t n, const std::complex<T>* roots, Lanes<T>* x, Lanes<T>* spare) {
  for (int64_t step = 1; n > 1; std::swap(x, spare)) {
    const int radix = radix_of(n);
    const auto run = radix == 4 ? pass<4, T> : radix == 2 ? pass<2, T> : radix == 3 ? pass<3, T> : radix == 5 ? pass<5, T> : pass<0, T>;
    run(radix, n /= radix, step, roots, x, spare);
    step *= radix;
  }
  return x;
}

// The lines along the last dimension of a tensor. A real number has no second part.
template <class T> struct Lines {
  Tensor t;
  const int parts = is_complex(t.type) ? 2 : 1;
  const int64_t length = t.shape[t.rank - 1], step = t.strides[t.rank - 1] * parts, count = element_count(t) / length;

  T* line(int64_t number) const {
    int64_t offset = 0;
    for (int d = t.rank - 2; d >= 0; number /= t.shape[d--]) offset += number % t.shape[d] * t.strides[d];
    return static_cast<T*>(t.data) + offset * parts;
  }
};

// `t` with its last dimension as a matrix of so many rows, which is then transposed.
Tensor columns_of(Tensor t, int64_t rows) {
  const int last = t.rank++ - 1;
  t.shape[last] /= rows, t.shape[last + 1] = rows, t.strides[last + 1] = t.strides[last] * t.shape[last];
  return t;
}

template <class T> class Transformer {
 public:
  // Along the last dimension, whose shorter side holds half of a spectrum.
  void transform(const Tensor& x, const Tensor& y, bool inverse) {
    const Lines<T> from{x}, to{y};
    const int64_t n = std::max(from.length, to.length);
    const bool is_short = n <= (from.count < Lanes<T>::count ? largest_radix * largest_radix / 8 : longest_line);
    if (is_smooth(n) && is_short) in_lanes(from, to, inverse);
    else if (is_smooth(n) && from.parts + to.parts == 4) in_two_steps(x, y, inverse);
    else if (n % 2 == 0 && from.parts + to.parts == 3) inverse ? to_pairs(from, to) : from_pairs(from, to);
    else through_a_copy(from, to, inverse);
  }

 private:
  using Complex = std::complex<T>;
  enum Table { roots, chirp, spectrum };
  PlanCache<std::shared_ptr<const Numbers<T>>> tables_;
  Numbers<T> halfway_, copy_, pairs_;

  template <class Element> std::shared_ptr<const Numbers<T>> table(Table kind, int64_t n, Element element) {
    return tables_.get(Key(kind, n), [&] {
      auto made = std::make_shared<Numbers<T>>(n);
      for (int64_t k = 0; k < n; ++k) (*made)[k] = element(k);
      return made;
    });
  }

  auto roots_of(int64_t n) { return table(roots, n, [n](int64_t k) { return root<T>(k, n); }); }

  // Gapless complex lines of `length`, as many as `like` has.
  static Tensor room(Numbers<T>& memory, Tensor like, int64_t length) {
    like.shape[like.rank - 1] = length;
    memory.resize(std::max<size_t>(memory.size(), element_count(like)));
    like.data = memory.data(), like.type = sizeof(T) == 4 ? Type::complex64 : Type::complex128;
    return row_major(like);
  }

  // The inverse transform is the forward one between two conjugations.
  void in_lanes(const Lines<T>& from, const Lines<T>& to, bool inverse) {
    constexpr int lanes = Lanes<T>::count;
    const int64_t n = std::max(from.length, to.length);
    const auto own = roots_of(n);
#pragma omp parallel for schedule(static) if (from.count * n >= least_for_threads)
    for (int64_t first = 0; first < from.count; first += lanes) {
      thread_local std::vector<Lanes<T>> buffer;
      buffer.resize(std::max<size_t>(buffer.size(), 2 * n));
      Lanes<T>* x = buffer.data();
      T *sources[lanes], *targets[lanes];  // lanes that are left over repeat the last line
      for (int lane = 0; lane < lanes; ++lane) {
        const int64_t number = std::min(first + lane, from.count - 1);
        sources[lane] = from.line(number), targets[lane] = to.line(number);
      }
      for (int64_t k = 0; k < from.length; ++k) {
        Lanes<T> value = {};
        for (int lane = 0; lane < lanes; ++lane) value.re[lane] = sources[lane][k * from.step];
        if (from.parts == 2 && (to.parts == 2 || (k && 2 * k != n)))
          for (int lane = 0; lane < lanes; ++lane) value.im[lane] = sources[lane][k * from.step + 1];
        if (k && n - k >= from.length) x[n - k] = value;
        x[k] = {value.re, inverse ? -value.im : value.im};
      }
      const Lanes<T>* y = passes(n, own->data(), x, x + n);
      for (int64_t k = 0; k < to.length; ++k) {
        const Lanes<T> value = {y[k].re, inverse ? -y[k].im : y[k].im};
        if (to.parts == 1)
          for (int lane = 0; lane < lanes; ++lane) targets[lane][k * to.step] = value.re[lane];
        else
          for (int lane = 0; lane < lanes; ++lane)
            targets[lane][k * to.step] = value.re[lane], targets[lane][k * to.step + 1] = value.im[lane];
      }
    }
  }

  template <class Visit> static void each(int64_t lines, int64_t length, Visit visit) {
    constexpr int64_t run = 1024;
#pragma omp parallel for collapse(2) schedule(static) if (lines * length >= least_for_threads)
    for (int64_t line = 0; line < lines; ++line)
      for (int64_t first = 0; first < length; first += run) visit(line, first, std::min(first + run, length));
  }

  // Cooley and Tukey: as a matrix, a line is transformed along its columns, turned, and transformed along its rows.
  void in_two_steps(const Tensor& x, const Tensor& y, bool inverse) {
    const int64_t n = x.shape[x.rank - 1];
    int64_t rows = 1;
    while (rows * rows * 4 <= n) rows *= radix_of(n / rows);
    const Lines<T> columns{columns_of(x, rows)}, turned{room(halfway_, columns.t, rows)};
    in_lanes(columns, turned, inverse);
    const auto own = roots_of(n);
    each(turned.count, rows, [&](int64_t line, int64_t first, int64_t end) {
      Complex* values = halfway_.data() + line * rows;
      for (int64_t k = first, column = line % (n / rows); k < end; ++k)
        values[k] = times(values[k], inverse ? conj((*own)[column * k]) : (*own)[column * k]);
    });
    in_lanes({columns_of(room(halfway_, x, n), n / rows)}, {columns_of(y, n / rows)}, inverse);
  }

  // A real line is a complex one of half the length. Symmetry tells the spectra of its even and odd points apart.
  void from_pairs(const Lines<T>& from, const Lines<T>& to) {
    const int64_t half = from.length / 2;
    const Tensor pairs = room(pairs_, from.t, half);
    each(from.count, half, [&](int64_t line, int64_t first, int64_t end) {
      const T* source = from.line(line);
      for (int64_t k = first; k < end; ++k) pairs_[line * half + k] = {source[2 * k * from.step], source[(2 * k + 1) * from.step]};
    });
    transform(pairs, pairs, false);
    const auto own = roots_of(2 * half);
    each(to.count, to.length, [&](int64_t line, int64_t first, int64_t end) {
      T* target = to.line(line);
      for (int64_t k = first; k < end; ++k) {
        const Complex a = pairs_[line * half + (k < half ? k : 0)], b = conj(pairs_[line * half + (k ? half - k : 0)]);
        const Complex odd = times(a - b, (*own)[k]);
        target[k * to.step] = (a.real() + b.real() + odd.imag()) / 2;
        target[k * to.step + 1] = k % half ? (a.imag() + b.imag() - odd.real()) / 2 : 0;
      }
    });
  }

  void to_pairs(const Lines<T>& from, const Lines<T>& to) {
    const int64_t half = to.length / 2;
    const Tensor pairs = room(pairs_, to.t, half);
    const auto own = roots_of(2 * half);
    each(from.count, half, [&](int64_t line, int64_t first, int64_t end) {
      const T* source = from.line(line);
      for (int64_t k = first; k < end; ++k) {
        const T *low = source + k * from.step, *high = source + (half - k) * from.step;
        const Complex a = {low[0], k ? low[1] : 0}, b = {high[0], k ? -high[1] : 0}, odd = times(a - b, conj((*own)[k]));
        pairs_[line * half + k] = a + b + Complex(-odd.imag(), odd.real());
      }
    });
    transform(pairs, pairs, true);
    each(to.count, half, [&](int64_t line, int64_t first, int64_t end) {
      T* target = to.line(line);
      for (int64_t k = first; k < end; ++k)
        target[2 * k * to.step] = pairs_[line * half + k].real(), target[(2 * k + 1) * to.step] = pairs_[line * half + k].imag();
    });
  }

  // For long real lines of odd lengths, and for Bluestein's method, which convolves with a chirp at a length that suits.
  void through_a_copy(const Lines<T>& from, const Lines<T>& to, bool inverse) {
    const int64_t n = std::max(from.length, to.length), m = is_smooth(n) ? n : std::bit_ceil(uint64_t(2 * n - 1));
    const auto turns = m == n ? nullptr : table(chirp, n, [n](int64_t k) { return root<T>(k * k % (2 * n), 2 * n); });
    const auto kernel = m == n ? nullptr : spectrum_of(*turns, m);
    const Tensor copy = room(copy_, from.t, m);
    each(from.count, m, [&](int64_t line, int64_t first, int64_t end) {
      const T* source = from.line(line);
      for (int64_t k = first; k < end; ++k) {
        Complex value = 0;
        if (k < n) {
          const bool is_mirrored = k >= from.length, is_real = from.parts == 1 || (to.parts == 1 && (!k || 2 * k == n));
          const T* at = source + (is_mirrored ? n - k : k) * from.step;
          value = {at[0], is_real ? 0 : is_mirrored != inverse ? -at[1] : at[1]};
        }
        copy_[line * m + k] = turns && k < n ? times(value, (*turns)[k]) : value;
      }
    });
    transform(copy, copy, false);
    if (kernel) {
      each(from.count, m, [&](int64_t line, int64_t first, int64_t end) {
        for (int64_t k = first; k < end; ++k) copy_[line * m + k] = times(copy_[line * m + k], (*kernel)[k]);
      });
      transform(copy, copy, true);
    }
    each(to.count, to.length, [&](int64_t line, int64_t first, int64_t end) {
      T* target = to.line(line);
      for (int64_t k = first; k < end; ++k) {
        const Complex value = turns ? times(copy_[line * m + k], (*turns)[k]) : copy_[line * m + k];
        target[k * to.step] = value.real();
        if (to.parts == 2) target[k * to.step + 1] = inverse ? -value.imag() : value.imag();
      }
    });
  }

  std::shared_ptr<const Numbers<T>> spectrum_of(const Numbers<T>& turns, int64_t m) {
    const int64_t n = turns.size();
    auto made = std::make_shared<Numbers<T>>();
    return tables_.get(Key(spectrum, n), [&] {
      const Tensor line = room(*made, Tensor(nullptr, {}, {m}, {1}, false), m);
      for (int64_t k = 0; k < n; ++k) (*made)[k] = (*made)[(m - k) % m] = conj(turns[k]) / T(m);
      transform(line, line, false);
      return made;
    });
  }
};

}  // namespace

struct Plans {
  Transformer<float> in_float32;
  Transformer<double> in_float64;
};

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void fft(Plans& plans, int axis, bool inverse, const Tensor& x, const Tensor& y) {
  if (element_count(x) <= 0 || element_count(y) <= 0) return;
  if (x.type == Type::float32 || x.type == Type::complex64) plans.in_float32.transform(moved_last(x, axis), moved_last(y, axis), inverse);
  else plans.in_float64.transform(moved_last(x, axis), moved_last(y, axis), inverse);
}

}  // namespace shoal::stockham
