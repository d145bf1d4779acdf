// Where a convolution or a matmul on the CPU leaves its sums, and when a program's epilogue gets them.
#pragma once

#include <omp.h>

#include "micro_kernel.h"
#include "tiled.h"

#pragma GCC visibility push(hidden)
namespace shoal::tiled {

// Without an epilogue they go to `y`. With one, a thread that takes whole rows, at `most` that many at a time, keeps
// writing to the same memory, which stays in its cache. If `most` is zero, all sums come before the epilogue.
class Sums {
 public:
  Sums(const Epilogue& then, float* y, int64_t rows, int64_t width, int64_t most, Scratch& scratch)
      : then_(then), y_(y), rows_(rows), width_(width), room_(then ? rounded_up(most * width, 16) : 0) {
    if (then) y_ = static_cast<float*>(scratch.get(Scratch::y, (room_ ? omp_get_max_threads() * room_ : rows * width) * sizeof(float)));
  }

  // Where row 0 would be, for this thread's block that starts at the row `first`.
  float* origin(int64_t first) const { return room_ ? y_ + omp_get_thread_num() * room_ - first * width_ : y_; }

  void after_block(int64_t first, int64_t count) const {
    if (room_) then_(origin(first), first, first + count);
  }

  void after_all() const {
    if (!then_ || room_) return;
    const int64_t parts = rows_ * width_ < 1 << 14 ? 1 : omp_get_max_threads();
#pragma omp parallel for if (parts > 1)
    for (int64_t part = 0; part < parts; ++part) then_(y_, rows_ * part / parts, rows_ * (part + 1) / parts);
  }

 private:
  const Epilogue then_;
  float* y_;
  const int64_t rows_, width_, room_;
};

// For a problem that has no products.
inline void without_terms(Plans& plans, const Options& options, const Tensor& bias, int channel_dim, const Tensor& residual,
                          Tensor y, const Epilogue& then) {
  if (element_count(y) == 0) return;
  const Sums sums(then, static_cast<float*>(y.data), element_count(y) / y.shape[channel_dim], y.shape[channel_dim], 0, plans.scratch);
  y.data = sums.origin(0);
  finish(nullptr, options, {}, bias, channel_dim, residual, y);
  sums.after_all();
}

}  // namespace shoal::tiled
#pragma GCC visibility pop
