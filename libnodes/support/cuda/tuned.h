// Shoal's own kernels for convolutions and products, as candidates beside the vendors'.
#pragma once

#include <memory>
#include <unordered_set>

#include "tuning.h"

#pragma GCC visibility push(hidden)
namespace shoal::tuned {

// Copies of filters in the layouts that the kernels read. Those of constants are made once, for all sizes.
class PackedWeights {
 public:
  // `w` with `strides`, among `count` elements of which the others are zero.
  const void* operator()(cudaStream_t, const Tensor& w, List strides, int64_t count);

 private:
  std::unordered_map<std::string, std::shared_ptr<void>> copies_;
};

// Says which weights a kernel may read before its inputs are there. At its first use, a constant may still be on its
// way from an earlier kernel.
class SeenWeights {
 public:
  bool is_settled(const Tensor& w) { return w.constant && !seen_.insert(w.data).second; }

 private:
  std::unordered_set<const void*> seen_;
};

// Where a kernel finds its operands. A pitch is the distance between two pixels.
struct Addresses {
  const void *x, *w, *bias, *residual;
  void* y;
  int x_pitch, residual_pitch, y_pitch;

  Addresses(const Operands& t) : x_pitch(pixel_pitch(t.x)), residual_pitch(pixel_pitch(t.residual)), y_pitch(pixel_pitch(t.y)) {}
  void take(const Operands& t, const void* weights) {
    x = t.x.data, w = weights, bias = t.bias.data, residual = t.residual.data, y = t.y.data;
  }
};

// The most halves, up to 8, that move as one word in each of these images and vectors, for groups of `channels`.
int common_unit(std::initializer_list<Tensor>, int64_t channels);

Candidate always(const std::string& name, Launch);

// Both take two-dimensional windows, a gapless bias, and images that have a pitch and span fewer than 2^30 elements.
void add_tiled(std::vector<Candidate>&, PackedWeights&, const Window&, const Options&, const Operands&);
void add_depthwise(std::vector<Candidate>&, PackedWeights&, const Window&, const Options&, const Operands&);

// For a product, as a convolution with gapless filters. It goes first, if it applies.
void add_few_rows(std::vector<Candidate>&, SeenWeights&, const Options&, const Operands&);

// The weights of a QuantizedGemm, as matrices with gapless rows. `words` counts those of a column.
struct Codes {
  const uint32_t* w;
  const int16_t* offsets;
  const float* scales;
  int64_t pitch, offset_pitch, scale_pitch;
  int bits, offset, words, words_per_block, columns;
};

// For gapless matrices and aligned operands. The codes' columns and pitches are multiples of four.
void multiply_by_codes(cudaStream_t, const Codes&, bool is_settled, const Tensor& x, const Tensor& y);
void decode_into(cudaStream_t, const Codes&, const Tensor& matrix);

}  // namespace shoal::tuned
#pragma GCC visibility pop
