// Brings a matmul of any strides into the form that BLAS takes.
#pragma once

#include <climits>
#include <stdexcept>

#include "staging.h"

#pragma GCC visibility push(hidden)
namespace shoal {

inline int narrowed(int64_t size) {
  if (size > INT_MAX) throw std::runtime_error("BLAS and LAPACK take no matrix with a side or a stride of 2^31 or more");
  return int(size);
}

// Matrices in column-major order, `step` elements apart.
struct Matrices {
  char* data;
  bool transposed;
  int leading;
  int64_t step;
};

// c = a b, for `count` matrices each.
struct BlasCall {
  Type type;
  int m, n, k;
  int64_t count;
  Matrices a, b, c;
};

// Has `multiply` make each call that the product needs.
template <class Multiply>
void blas_gemm(Scratch& scratch, CUstream_st* stream, const Options& options, const Tensor& x, const Tensor& w,
               const Tensor& bias, const Tensor& residual, const Tensor& y, Multiply multiply) {
  if (element_count(x) == 0 || element_count(y) == 0)
    return finish(stream, options, {}, bias, y.rank - 1, residual, as_real(y));
  const auto readable = [&](Scratch::Role role, const Tensor& t) {
    return is_matrix(t, -1) || is_matrix(t, -2) ? t : scratch.duplicate(stream, role, t);
  };
  const bool has_epilogue = present(bias) || present(residual) || options.activation != Activation::none;
  const bool is_direct = (is_matrix(y, -1) || is_matrix(y, -2)) && residual.data != y.data;
  const Tensor room = is_direct ? y : scratch.spare(Scratch::y, y);
  const Product p(readable(Scratch::x, x), readable(Scratch::w, w), {}, room);

  // A result in row-major order is the product of the transposes, swapped.
  const int rank = p.y.rank, batch = rank - 3;
  const bool swaps = is_matrix(p.y, -1);
  const int rows = swaps ? rank - 1 : rank - 2, columns = swaps ? rank - 2 : rank - 1;
  int64_t count = 1;
  for (int d = 0; d < batch; ++d) count *= p.y.shape[d];
  for (int64_t flat = 0; flat < count; ++flat) {
    const auto matrices = [&](const Tensor& t) {
      uint64_t rest = flat;
      int64_t offset = 0;
      for (int d = batch - 1; d >= 0; --d) offset += take(rest, t.shape[d]) * t.strides[d];
      const bool transposed = !is_matrix(t, rows - rank);
      const int inner = transposed ? columns : rows, outer = transposed ? rows : columns;
      const int64_t leading = t.shape[outer] == 1 ? t.shape[inner] : t.strides[outer];
      return Matrices{static_cast<char*>(t.data) + offset * element_bytes(t.type), transposed, narrowed(leading), t.strides[batch]};
    };
    multiply(BlasCall{y.type, narrowed(p.y.shape[rows]), narrowed(p.y.shape[columns]), narrowed(p.x.shape[rank - 1]),
                      p.y.shape[batch], matrices(swaps ? p.w : p.x), matrices(swaps ? p.x : p.w), matrices(p.y)});
  }
  if (has_epilogue) finish(stream, options, room, bias, y.rank - 1, residual, y);
  else if (!is_direct) copy(stream, room, y);
}

// Whether c is the product of a matrix with its own transpose, so that one triangle of it gives the other.
inline bool is_symmetric(const BlasCall& c) {
  return !is_complex(c.type) && c.count == 1 && c.m == c.n && c.a.data == c.b.data && c.a.leading == c.b.leading &&
         c.a.transposed != c.b.transposed;
}

}  // namespace shoal
#pragma GCC visibility pop
