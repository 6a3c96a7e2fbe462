// Float32 layer norm that takes one row at a time, while it is in the nearest cache. Unlike ATen's
// kernels, these write straight into a program's buffers. All tensors must be contiguous.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cmath>

#include "cpu/lanes.h"

namespace xlaplugin {
namespace {

// Not references, which a boxed call in torch 2.11 would read after it has dropped the arguments.
using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// A parameter's gradient is summed over so many rows at a time, which bounds its rounding error.
constexpr int64_t kRowsInASum = 64;

// The sum of `(x - centre)` to the power of 1 or 2.
template <int kPower>
XLA_INLINED float centred_sum(const float* x, float centre, int64_t width) {
  Lanes sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Lanes term = lanes(x + i + half * kLanes) - centre;
      sums[half] += kPower == 1 ? term : term * term;
    }
  }
  float sum = sum_of(sums[0] + sums[1]);
  for (; i < width; ++i) sum += (x[i] - centre) * (kPower == 1 ? 1 : x[i] - centre);
  return sum;
}

// The statistics are as `moments` in `_lowering/ops/_common.py` takes them.
XLA_VECTORISED void normalize_rows(const float* x, const float* weight, const float* bias,
                                   float eps, float* y, float* means, float* scales, int64_t rows,
                                   int64_t width) {
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    float first = std::isfinite(x[0]) ? x[0] : 0;
    float mean = means[row] = first + centred_sum<1>(x, first, width) / width;
    float scale = scales[row] = 1 / std::sqrt(centred_sum<2>(x, mean, width) / width + eps);
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      lanes(y + i) = (lanes(x + i) - mean) * scale * lanes(weight + i) + lanes(bias + i);
    }
    for (; i < width; ++i) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  }
}

// Sets one row of `d_x`, and adds the row's terms to the other two gradients.
XLA_VECTORISED void differentiate_row(const float* grad, const float* x, float mean, float scale,
                                      const float* weight, float* d_x, float* d_weight,
                                      float* d_bias, int64_t width) {
  const int64_t whole = width - width % kLanes;
  Lanes shifts = {}, slopes = {};
  for (int64_t i = 0; i < whole; i += kLanes) {
    Lanes own = lanes(grad + i), term = own * ((lanes(x + i) - mean) * scale);
    shifts += own * lanes(weight + i), slopes += term * lanes(weight + i);
    lanes(d_weight + i) += term, lanes(d_bias + i) += own;
  }
  float shift = sum_of(shifts), slope = sum_of(slopes);
  for (int64_t i = whole; i < width; ++i) {
    float term = grad[i] * ((x[i] - mean) * scale);
    shift += grad[i] * weight[i], slope += term * weight[i];
    d_weight[i] += term, d_bias[i] += grad[i];
  }
  shift /= width, slope /= width;
  for (int64_t i = 0; i < whole; i += kLanes) {
    Lanes normal = (lanes(x + i) - mean) * scale;
    lanes(d_x + i) = (lanes(grad + i) * lanes(weight + i) - shift - normal * slope) * scale;
  }
  for (int64_t i = whole; i < width; ++i) {
    d_x[i] = (grad[i] * weight[i] - shift - (x[i] - mean) * scale * slope) * scale;
  }
}

float* floats(const at::Tensor& x) { return x.data_ptr<float>(); }

Results layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                   double eps, at::Tensor& y, at::Tensor& mean, at::Tensor& scale) {
  normalize_rows(floats(x), floats(weight), floats(bias), static_cast<float>(eps), floats(y),
                 floats(mean), floats(scale), x.size(0), x.size(1));
  return {y, mean, scale};
}

Results layer_norm_backward(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& mean,
                            const at::Tensor& scale, const at::Tensor& weight, at::Tensor& d_x,
                            at::Tensor& d_weight, at::Tensor& d_bias) {
  const int64_t rows = x.size(0), width = x.size(1);
  const float *grads = floats(grad), *xs = floats(x), *means = floats(mean);
  const float *scales = floats(scale), *weights = floats(weight);
  float* results = floats(d_x);
  std::vector<float> part(2 * width);
  std::vector<double> sums(2 * width);
  for (int64_t row = 0, at = 0; row < rows; ++row, at += width) {
    differentiate_row(grads + at, xs + at, means[row], scales[row], weights, results + at,
                      part.data(), part.data() + width, width);
    if ((row + 1) % kRowsInASum && row + 1 < rows) continue;
    for (int64_t i = 0; i < 2 * width; ++i) sums[i] += std::exchange(part[i], 0);
  }
  std::copy_n(sums.begin(), width, floats(d_weight));
  std::copy_n(sums.begin() + width, width, floats(d_bias));
  return {d_x, d_weight, d_bias};
}

}  // namespace

// Only programs call these, with shapes that `_lowering/platforms/cpu/normalization.py` has
// checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def(
      "layer_norm(Tensor x, Tensor weight, Tensor bias, float eps, *, Tensor(a!) y, "
      "Tensor(b!) mean, Tensor(c!) scale) -> (Tensor(a!), Tensor(b!), Tensor(c!))",
      layer_norm);
  m.def(
      "layer_norm_backward(Tensor grad, Tensor x, Tensor mean, Tensor scale, Tensor weight, *, "
      "Tensor(a!) d_x, Tensor(b!) d_weight, Tensor(c!) d_bias) -> "
      "(Tensor(a!), Tensor(b!), Tensor(c!))",
      layer_norm_backward);
}

}  // namespace xlaplugin
