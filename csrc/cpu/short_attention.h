// Float32 attention, which is fastest over so few keys that those of a head stay in the cache.
#pragma once

#include <ATen/core/Tensor.h>

namespace xlaplugin {

// The features of all tensors, and the keys of the mask, must be dense.
struct Attention {
  at::Tensor q, k, v;
  std::optional<at::Tensor> mask;
  std::optional<at::Tensor> seeds;  // With dropout, the seed of each query's part of its mask.
  double dropout, scale;
  bool causal;

  // The result, and the logarithm of each query's normaliser. Both functions call ATen's flash
  // kernel where that can do the work and is faster.
  std::tuple<at::Tensor, at::Tensor> forward() const;

  // The gradients of `q`, `k` and `v`, and with `of_scores` that of the scores.
  std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& y,
                                   const at::Tensor& log_total, bool of_scores) const;
};

}  // namespace xlaplugin
