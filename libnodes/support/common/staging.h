// Brings tensors into the layout and type that a vendor needs, and applies the epilogues that it lacks.
// A library links either cpu/staging.cpp or cuda/staging.cu.
#pragma once

#include <optional>
#include <vector>

#include "../include/primitives.h"
#include "tensor.h"

#pragma GCC visibility push(hidden)
namespace shoal {

// y = activation(the sum of those terms that are present). All have the shape of y, and a term may be y itself.
struct Combination {
  Tensor y, terms[3];
  Options options;
};

void run(const Combination&, CUstream_st*);
void* allocate(size_t bytes);
void release(void*);
// On the CPU only. If `w` is mapped from a file, its pages need not stay in memory once they are packed.
void release_pages(const Tensor& w);

template <class T> SHOAL_INLINE T activate(T x, const Options& o) {
  switch (o.activation) {
    case Activation::relu: return op::relu(x);
    case Activation::leaky_relu: return op::leaky_relu(x, T(o.alpha));
    case Activation::clip: return op::clip(x, T(o.alpha), T(o.beta));
    case Activation::sigmoid: return op::sigmoid(x);
    case Activation::tanh: return op::tanh(x);
    case Activation::gelu: return op::gelu(x);
    case Activation::gelu_tanh: return op::gelu_tanh(x);
    case Activation::swish: return op::swish(x);
    case Activation::hard_swish: return op::hard_swish(x);
    default: return x;
  }
}

// Calls `use` with the tensor's data as a typed pointer.
template <class Half, class BFloat, class Use> SHOAL_INLINE void with_data(const Tensor& t, Use use) {
  switch (t.type) {
    case Type::float16: return use(static_cast<Half*>(t.data));
    case Type::bfloat16: return use(static_cast<BFloat*>(t.data));
    case Type::float32: return use(static_cast<float*>(t.data));
    case Type::float64: return use(static_cast<double*>(t.data));
#ifndef __CUDACC__  // only the CPU's kernels take integers
    case Type::int8: return use(static_cast<int8_t*>(t.data));
    case Type::uint8: return use(static_cast<uint8_t*>(t.data));
    case Type::int16: return use(static_cast<int16_t*>(t.data));
    case Type::int32: return use(static_cast<int32_t*>(t.data));
#endif
    default: return;
  }
}

// How many runs of `length` neighbours along the last dimension cover the result.
SHOAL_INLINE int64_t runs_per_row(const Combination& c, int length) { return (c.y.shape[c.y.rank - 1] + length - 1) / length; }
inline int64_t run_count(const Combination& c, int length) {
  return element_count(c.y) / c.y.shape[c.y.rank - 1] * runs_per_row(c, length);
}

// Computes one of those runs, in the type T.
template <class T, class Half, class BFloat, int length> SHOAL_INLINE void combine(const Combination& c, uint64_t run) {
  const int last = c.y.rank - 1;
  const int64_t first = take(run, runs_per_row(c, length)) * length;
  const int count = op::min<int64_t>(length, c.y.shape[last] - first);
  int64_t to = first * c.y.strides[last], from[3];
  for (int n = 0; n < 3; ++n) from[n] = first * c.terms[n].strides[last];
  for (int d = last - 1; d >= 0; --d) {
    const int64_t i = take(run, c.y.shape[d]);
    to += i * c.y.strides[d];
    for (int n = 0; n < 3; ++n) from[n] += i * c.terms[n].strides[d];
  }
  // A GPU keeps the sums in registers only if it can unroll these loops.
  const auto each = [&](auto body) {
    for (int i = 0; i < (length <= 8 ? length : count); ++i)
      if (length > 8 || i < count) body(i);
  };
  T sums[length];
  each([&](int i) { sums[i] = 0; });
  for (int n = 0; n < 3; ++n)
    if (const Tensor& t = c.terms[n]; t.rank > 0)
      with_data<Half, BFloat>(t, [&](auto* data) {
        const int64_t step = t.strides[last];
        each([&](int i) { sums[i] += op::cast<T>(data[from[n] + i * step]); });
      });
  if (c.options.activation != Activation::none) each([&](int i) { sums[i] = activate(sums[i], c.options); });
  with_data<Half, BFloat>(c.y, [&](auto* data) {
    const int64_t step = c.y.strides[last];
    each([&](int i) { data[to + i * step] = op::cast<std::remove_pointer_t<decltype(data)>>(sums[i]); });
  });
}

// y = activation(sum + bias + residual), where any of the three may be absent. The bias runs along `channel_dim`.
inline void finish(CUstream_st* stream, const Options& options, const Tensor& sum, const Tensor& bias, int channel_dim,
                   const Tensor& residual, const Tensor& y) {
  const Combination given{y, {sum, broadcast(along(bias, channel_dim, y), y, y.rank), residual}, options};
  // Walk y in the order in which it lies.
  int order[max_rank];
  for (int d = 0; d < y.rank; ++d) order[d] = d;
  std::stable_sort(order, order + y.rank, [&](int a, int b) {
    return (y.shape[a] == 1) != (y.shape[b] == 1) ? y.shape[a] == 1 : y.strides[a] > y.strides[b];
  });
  Combination sorted = given;
  for (int d = 0; d < y.rank; ++d) {
    sorted.y.shape[d] = y.shape[order[d]];
    sorted.y.strides[d] = y.strides[order[d]];
    for (int n = 0; n < 3; ++n) sorted.terms[n].strides[d] = given.terms[n].strides[order[d]];
  }
  // Walk as one the dimensions that follow each other in all operands.
  Tensor* all[] = {&sorted.y, &sorted.terms[0], &sorted.terms[1], &sorted.terms[2]};
  int last = 0;
  for (int d = 1; d < y.rank; ++d) {
    const int64_t extent = sorted.y.shape[d];
    const auto follows = [&](const Tensor* t) { return !present(*t) || t->strides[last] == t->strides[d] * extent; };
    if (sorted.y.shape[last] == 1 || std::all_of(all, all + 4, follows)) sorted.y.shape[last] *= extent;
    else sorted.y.shape[++last] = extent;
    for (Tensor* t : all) t->strides[last] = t->strides[d];
  }
  sorted.y.rank = last + 1;
  if (element_count(y) > 0) run(sorted, stream);
}

inline void copy(CUstream_st* stream, const Tensor& from, const Tensor& to) {
  finish(stream, {}, as_real(from), {}, 0, {}, as_real(to));
}

// Memory that calls share, one buffer for each role.
class Scratch {
 public:
  enum Role { x, w, bias, residual, y, packed, workspace, roles };

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { for (void* buffer : owned_) release(buffer); }

  void* get(Role role, size_t bytes) {
    if (bytes > bytes_[role]) {
      bytes = std::max(bytes, bytes_[role] * 3 / 2);
      // The smaller buffer stays, since a CUDA graph may hold its address.
      owned_.push_back(buffers_[role] = allocate(bytes));
      bytes_[role] = bytes;
    }
    return buffers_[role];
  }

  // Aligned room for a row-major tensor like `t`.
  Tensor spare(Role role, const Tensor& t) {
    Tensor result = row_major(t);
    result.data = get(role, element_count(t) * element_bytes(t.type));
    return result;
  }

  // An aligned, row-major copy of `t`, of another type if one is given.
  Tensor duplicate(CUstream_st* stream, Role role, const Tensor& t, std::optional<Type> type = {}) {
    Tensor result = t;
    result.type = type.value_or(t.type);
    result = spare(role, result);
    copy(stream, t, result);
    return result;
  }

  // Where to write a result that must have the gapless layout `wanted`: `t` itself, if it has.
  Tensor room(Role role, const Tensor& t, Tensor wanted) {
    if (present(t) && !same_layout(t, wanted)) wanted.data = get(role, element_count(t) * element_bytes(wanted.type));
    return wanted;
  }

  // The elements of `t` in the gapless layout `wanted`.
  Tensor stage(CUstream_st* stream, Role role, const Tensor& t, const Tensor& wanted) {
    Tensor staged = room(role, t, wanted);
    if (staged.data != t.data) copy(stream, t, staged), staged.constant = false;
    return staged;
  }

 private:
  void* buffers_[roles] = {};
  size_t bytes_[roles] = {};
  std::vector<void*> owned_;
};

}  // namespace shoal
#pragma GCC visibility pop
