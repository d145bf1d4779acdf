// Convolutions and matrix products on the GPU, each by whichever of cuDNN, cuBLASLt and our own kernels is fastest.
#include "tuned.h"

#include <memory>

namespace shoal::tuned {
namespace {

bool suits_own_kernels(const Operands& t) {
  const auto suits = [](const Tensor& operand) {
    // Half the range, since offsets pass through the padding.
    return !present(operand) || (alignment(operand) == 16 && element_count(operand) < (1 << 30) &&
                                 same_layout(operand, operand.rank > 1 ? channels_last(operand) : row_major(operand)));
  };
  return element_bytes(t.y.type) == 2 && t.y.rank == 4 && t.x.shape[1] % 8 == 0 && t.y.shape[1] % 8 == 0 &&
         suits(t.x) && suits(t.w) && suits(t.bias) && suits(t.residual) && suits(t.y);
}

// A channels-last image as a matrix with a row for each pixel.
Tensor as_matrix(const Tensor& t) {
  if (!present(t)) return t;
  return Tensor(t.data, t.type, {element_count(t) / t.shape[1], t.shape[1]}, {t.shape[1], 1}, t.constant);
}

bool is_product(const Window& window, const Operands& t) {
  for (int d = 0; d < window.rank; ++d)
    if (window.kernel[d] != 1 || window.strides[d] != 1 || window.pads[d] != 0 || t.x.shape[d + 2] != t.y.shape[d + 2])
      return false;
  for (const Tensor* operand : {&t.x, &t.w, &t.residual, &t.y})
    if (present(*operand) && !same_layout(*operand, channels_last(*operand))) return false;
  return t.w.shape[1] == t.x.shape[1];
}

Candidate always(const char* name, Launch launch) {
  return {name, [=] { return launch; }};
}

}  // namespace

struct Plans {
  std::unique_ptr<cudnn::Plans, void (*)(cudnn::Plans*)> convs{cudnn::create(), cudnn::destroy};
  std::unique_ptr<cublaslt::Plans, void (*)(cublaslt::Plans*)> products{cublaslt::create(), cublaslt::destroy};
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

void conv(Plans& plans, cudaStream_t stream, const Window& window, const Options& options, const Tensor& x,
          const Tensor& w, const Tensor& bias, const Tensor& residual, const Tensor& y) {
  const Operands given{x, w, bias, residual, y};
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
    if (w.shape[1] == x.shape[1]) add_tiled(candidates, window, options, given);
    else if (w.shape[1] == 1 && x.shape[1] == y.shape[1]) add_depthwise(candidates, window, options, given);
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
    if (const Operands image = as_convolution(given); suits_own_kernels(image))
      add_tiled(candidates, Window({1, 1}, {1, 1}, {1, 1}, {0, 0}), options, image);
  });
}

}  // namespace shoal::tuned
