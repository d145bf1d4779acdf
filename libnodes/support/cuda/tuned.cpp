// Convolutions and matrix products on the GPU, each by whichever of cuDNN, cuBLASLt and our own kernels is fastest.
#include "tuned.h"

#include "../common/staging.h"

namespace shoal::tuned {
namespace {

bool suits_own_kernels(const Operands& t) {
  constexpr int64_t most = 1 << 30;  // half the range, since offsets pass through the padding
  const auto suits = [](const Tensor& image) {
    return !present(image) || (pixel_pitch(image) && element_count(image) / image.shape[1] * pixel_pitch(image) < most);
  };
  return element_bytes(t.y.type) == 2 && t.y.rank == 4 && suits(t.x) && suits(t.residual) && suits(t.y) &&
         element_count(t.w) / t.w.shape[1] * (t.w.shape[1] + 7) < most && same_layout(t.bias, row_major(t.bias));
}

// A channels-last image as a matrix with a row for each pixel.
Tensor as_matrix(const Tensor& t) {
  if (!present(t)) return t;
  return Tensor(t.data, t.type, {element_count(t) / t.shape[1], t.shape[1]}, {pixel_pitch(t), 1}, t.constant);
}

bool is_product(const Window& window, const Operands& t) {
  for (int d = 0; d < window.rank; ++d)
    if (window.kernel[d] != 1 || window.strides[d] != 1 || window.pads[d] != 0 || t.x.shape[d + 2] != t.y.shape[d + 2])
      return false;
  for (const Tensor* image : {&t.x, &t.residual, &t.y})
    if (present(*image) && !pixel_pitch(*image)) return false;
  return t.w.shape[1] == t.x.shape[1] && same_layout(t.w, channels_last(t.w));
}

}  // namespace

const void* PackedWeights::operator()(cudaStream_t stream, const Tensor& w, List strides, int64_t count) {
  Tensor layout = w;
  std::copy(strides.begin(), strides.end(), layout.strides);
  if (count == element_count(w) && same_layout(w, layout) && alignment(w) == 16) return w.data;
  std::shared_ptr<void>& kept = copies_[Key(w.constant ? w.data : nullptr, w, layout).bytes()];
  if (kept && w.constant) return kept.get();
  if (const size_t bytes = count * element_bytes(w.type); !kept) {
    kept.reset(allocate(bytes), release);
    check(cudaMemsetAsync(kept.get(), 0, bytes, stream), "packing weights");
  }
  layout.data = kept.get();
  copy(stream, w, layout);
  return layout.data;
}

int common_unit(std::initializer_list<Tensor> tensors, int64_t channels) {
  int64_t bits = channels | 8;
  for (const Tensor& t : tensors) bits |= alignment(t) / 2 | (t.rank > 1 ? pixel_pitch(t) : 0);
  return bits & -bits;
}

Candidate always(const std::string& name, Launch launch) {
  return {name, [=] { return launch; }};
}

struct Plans {
  std::unique_ptr<cudnn::Plans, void (*)(cudnn::Plans*)> convs{cudnn::create(), cudnn::destroy};
  std::unique_ptr<cublaslt::Plans, void (*)(cublaslt::Plans*)> products{cublaslt::create(), cublaslt::destroy};
  PackedWeights packed;
  PlanCache<Launch> cache;

  // `more` adds the candidates other than `vendor`, which can also take empty operands.
  template <class More> void run(cudaStream_t stream, const Key& key, const Operands& t, Candidate vendor, More more) {
    cache.get(key, [&] {
      std::vector<Candidate> candidates{vendor};
      if (element_count(t.x) > 0 && element_count(t.y) > 0) more(candidates);
      return fastest(stream, key, candidates, t);
    })(stream, t);
  }
};

Plans* create() { return new Plans; }
void destroy(Plans* plans) { delete plans; }

void conv(Plans& plans, cudaStream_t stream, const Window& given_window, const Options& options, const Tensor& x,
          const Tensor& w, const Tensor& bias, const Tensor& residual, const Tensor& y) {
  const Window window = planar(given_window);
  const Operands given{planar(x), planar(w), bias, planar(residual), planar(y)};
  const Candidate vendor = always("cuDNN", [=, &plans](cudaStream_t stream, const Operands& t) {
    cudnn::conv(*plans.convs, stream, window, options, t.x, t.w, t.bias, t.residual, t.y);
  });
  plans.run(stream, Key("tuned conv", window, options, given), given, vendor, [&](std::vector<Candidate>& candidates) {
    if (is_product(window, given))
      candidates.push_back(always("cuBLASLt", [=, &plans](cudaStream_t stream, const Operands& t) {
        const Tensor w(t.w.data, t.w.type, {t.w.shape[1], t.w.shape[0]}, {1, t.w.shape[1]}, t.w.constant);
        cublaslt::gemm(*plans.products, stream, options, as_matrix(t.x), w, t.bias, as_matrix(t.residual), as_matrix(t.y));
      }));
    if (!suits_own_kernels(given)) return;
    const bool is_depthwise = w.shape[1] == 1 && x.shape[1] == y.shape[1];
    (is_depthwise ? add_depthwise : add_tiled)(candidates, plans.packed, window, options, given);
    // The first is taken where nothing is timed, and cuDNN is many times slower on some grouped convolutions.
    if (is_depthwise || (16 <= w.shape[1] && w.shape[1] < x.shape[1]))
      std::rotate(candidates.begin(), candidates.begin() + 1, candidates.end());
  });
}

void gemm(Plans& plans, cudaStream_t stream, const Options& options, const Tensor& x, const Tensor& w,
          const Tensor& bias, const Tensor& residual, const Tensor& y) {
  const Operands given{x, w, bias, residual, y};
  const Candidate vendor = always("cuBLASLt", [=, &plans](cudaStream_t stream, const Operands& t) {
    cublaslt::gemm(*plans.products, stream, options, t.x, t.w, t.bias, t.residual, t.y);
  });
  plans.run(stream, Key("tuned gemm", options, given), given, vendor, [&](std::vector<Candidate>& candidates) {
    // The tiled kernel takes only addresses from a call's operands, so it can be given the matrices themselves.
    if (const Operands image = as_convolution(given); suits_own_kernels(image) && same_layout(image.w, channels_last(image.w)))
      add_tiled(candidates, plans.packed, Window({1, 1}, {1, 1}, {1, 1}, {0, 0}), options, image);
  });
}

}  // namespace shoal::tuned
