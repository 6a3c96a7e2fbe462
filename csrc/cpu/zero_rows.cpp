// Float32 matmuls and attention gradients that skip rows of zeros. A gradient has such a row for
// each position that the loss ignores: padding, a token with no label, or all but the one that a
// classifier reads. Multiplied by finite numbers, it adds nothing.
#include <ATen/ops/mm.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <cmath>

#include "cpu/lanes.h"
#include "cpu/short_attention.h"

namespace xlaplugin {
namespace {

XLA_VECTORISED bool is_zero(const float* row, int64_t length) {
  if (row[0] != 0) return false;
  decltype(Lanes{} != 0) found{};
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) found |= lanes(row + i) != 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (found[lane]) return false;
  }
  return std::all_of(row + i, row + length, [](float x) { return x == 0; });
}

// It may return false for finite numbers whose sum overflows.
bool are_finite(c10::ArrayRef<at::Tensor> tensors) {
  return std::ranges::all_of(
      tensors, [](const at::Tensor& x) { return std::isfinite(x.sum().item<float>()); });
}

constexpr int64_t kRowsToProbe = 16;

// A smaller saving would be lost to the copies and the check for finite values.
bool is_worth_skipping(int64_t kept, int64_t rows) { return 4 * kept <= 3 * rows; }

// The indices of the nonzero rows of `x`, if its matmul with `other` should skip the rest.
std::optional<at::Tensor> rows_to_keep(const at::Tensor& x, const at::Tensor& other) {
  if (x.stride(1) != 1) return std::nullopt;
  const int64_t rows = x.size(0), length = x.size(1), pitch = x.stride(0);
  const float* first = x.const_data_ptr<float>();
  // Sample rows at an irrational stride, so that the samples cannot line up with padding that
  // repeats in each sequence.
  int64_t zeros = 0;
  for (int64_t probe = 1; probe <= kRowsToProbe; ++probe) {
    zeros += is_zero(first + (probe * 633 % 1024 * rows / 1024) * pitch, length);
  }
  if (zeros < kRowsToProbe / 8) return std::nullopt;
  std::vector<int64_t> kept;
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_zero(first + row * pitch, length)) kept.push_back(row);
  }
  if (!is_worth_skipping(std::ssize(kept), rows) || !are_finite(other)) return std::nullopt;
  return at::tensor(kept, c10::kLong);
}

// These rows, laid out as `x` is.
at::Tensor rows_of(const at::Tensor& x, const at::Tensor& rows) {
  return x.stride(1) == 1 ? x.index_select(0, rows) : x.t().index_select(1, rows).t();
}

// Zero rows of `a` give zero rows of the result, as in the gradient of a layer's input. Zero
// columns of `a` or zero rows of `b` drop terms of the sum, as in the gradient of its weight.
at::Tensor& skipping_matmul(const at::Tensor& a, const at::Tensor& b, at::Tensor& out) {
  if (auto rows = rows_to_keep(a, b)) {
    return out.zero_().index_add_(0, *rows, at::mm(rows_of(a, *rows), b));
  }
  auto terms = rows_to_keep(a.t(), b);
  if (!terms) terms = rows_to_keep(b, a);
  if (!terms) return at::mm_out(out, a, b);
  return at::mm_out(out, rows_of(a.t(), *terms).t(), rows_of(b, *terms));
}

// Counts the queries up to the last whose gradient is not zero, and at least one. The last
// dimension of `grad` must be dense.
int64_t queries_in_use(const at::Tensor& grad) {
  auto rows = grad.accessor<const float, 4>();
  for (int64_t query = rows.size(2) - 1; query > 0; --query) {
    for (int64_t item = 0; item < rows.size(0); ++item) {
      for (int64_t head = 0; head < rows.size(1); ++head) {
        if (!is_zero(rows[item][head][query].data(), rows.size(3))) return query + 1;
      }
    }
  }
  return 1;
}

// Only the last queries are left out, so that a causal mask still fits the others.
std::vector<at::Tensor> skipping_attention_backward(
    const at::Tensor& grad, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
    const at::Tensor& y, const at::Tensor& log_total, const std::optional<at::Tensor>& mask,
    const std::optional<at::Tensor>& seeds, double dropout, double scale, bool causal,
    bool of_scores) {
  bool may_skip = q.scalar_type() == c10::kFloat && !of_scores;
  int64_t queries = q.size(2), used = may_skip ? queries_in_use(grad) : queries;
  bool skips = is_worth_skipping(used, queries) && are_finite({q, k, v, y, log_total});
  auto first = [&](const at::Tensor& x) { return skips ? x.slice(2, 0, used) : x; };
  Attention call{first(q), k, v, mask ? first(*mask) : mask, seeds, dropout, scale, causal};
  auto gradients = call.backward(first(grad), first(y), first(log_total), of_scores);
  if (!skips) return gradients;
  at::Tensor grad_all = at::zeros_like(q);
  first(grad_all).copy_(std::exchange(gradients[0], grad_all));
  return gradients;
}

}  // namespace

// Only programs call these, with shapes that `_lowering/platforms/cpu` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def("skipping_matmul(Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)", skipping_matmul);
  m.def("skipping_attention_backward", skipping_attention_backward);
}

}  // namespace xlaplugin
