#include "aten/work.h"

#include <c10/util/accumulate.h>

#include "aten/on_host.h"
#include "aten/pieces.h"
#include "aten/tensors.h"

namespace xlaplugin {
namespace {

constexpr int64_t kCallNs = 4000;  // The cost of the smallest call.
constexpr int64_t kMaxSmallNs = 200'000;

// A program saves the overhead of a typical call. Fusion gains nothing on operands so small that
// they stay in the cache.
constexpr int64_t kSavedCallNs = 8000, kCachedNs = 100'000;

// Roughly the rates of two cores. Only the ratio to `cost_ns` in `_executor/costs.py` matters.
constexpr double kBytesPerNs = 10, kMultiplyAddsPerNs = 40;

double elements(const Layout& layout) { return c10::multiply_integers(layout.sizes); }

double multiply_adds(std::string_view name, c10::ArrayRef<Layout> operands,
                     c10::ArrayRef<Layout> results) {
  if (operands.size() < 2 || results.empty()) return 0;
  auto size = [](const Layout& x, size_t back) -> double {
    return x.sizes.size() < back ? 1 : x.sizes[x.sizes.size() - back];
  };
  auto filter = [](const Layout& x) { return elements(x) / std::max<int64_t>(x.sizes.at(0), 1); };
  if (name.ends_with("mm")) return elements(results[0]) * size(operands.back(), 2);
  if (name == "aten::convolution") return elements(results[0]) * filter(operands[1]);
  if (operands.size() < 3) return 0;
  if (name == "aten::convolution_backward") return 2 * elements(operands[0]) * filter(operands[2]);
  if (name.starts_with("aten::_scaled_dot_product")) {
    return (name.ends_with("backward") ? 5 : 2) * elements(operands[0]) * size(operands[2], 2);
  }
  return 0;
}

}  // namespace

int64_t estimated_ns(const Description& call, c10::ArrayRef<Layout> results) {
  std::string_view name = call.op.operator_name().name;
  // A lookup reads only the rows that it gives.
  bool is_lookup = name == "aten::embedding" || name == "aten::index_select" ||
                   name == "aten::index" || name == "aten::gather";
  double bytes = 0;
  for (const Layout& x : results) bytes += elements(x) * c10::elementSize(x.dtype);
  for (size_t i = is_lookup; i < call.operands.size(); ++i) {
    const Layout& x = call.operands[i];
    bytes += elements(x) * c10::elementSize(x.dtype) * (1 + call.is_written[i]);
  }
  double arithmetic = multiply_adds(name, call.operands, results);
  return kCallNs + std::min(bytes / kBytesPerNs + arithmetic / kMultiplyAddsPerNs, 1e12);
}

int64_t saved_ns(const Description& call, int64_t work_ns) {
  std::string_view name = call.op.operator_name().name;
  // A program calls the same matmul and convolution kernels, and fuses only the rest.
  bool is_same = name.ends_with("mm") || name.starts_with("aten::convolution");
  return kSavedCallNs + (is_same ? 0 : std::max<int64_t>(work_ns - kCachedNs, 0) / 4);
}

int64_t sized_work_ns(const Signature& node) {
  if (node.plan) return node.plan->work_ns - kCallNs + 1;
  Layout view = layouts_of(node).first;
  return 1 + elements(view) * c10::elementSize(view.dtype) / (4 * kBytesPerNs);
}

bool is_small(const Description& call, c10::ArrayRef<Layout> results) {
  auto is_large = [](const Layout& x) {
    return elements(x) * c10::elementSize(x.dtype) >= kLargeBytes;
  };
  // cuDNN's backward pass cannot use what another kernel has saved.
  if (call.op.operator_name().name.starts_with("aten::_scaled_dot_product") &&
      c10::isReducedFloatingType(call.operands.at(0).dtype)) {
    return false;
  }
  return std::ranges::none_of(call.operands, is_large) && std::ranges::none_of(results, is_large) &&
         estimated_ns(call, results) <= kMaxSmallNs;
}

bool is_likely_small(const Description& call) {
  if (!is_small(call, {})) return false;
  OnHost on_host;
  std::vector<at::Tensor> operands;
  for (const Layout& x : call.operands) {
    operands.push_back(at::detail::empty_strided_meta(x.sizes, x.strides, x.dtype));
  }
  std::vector<Layout> results;
  try {
    Stack stack = call.arguments(operands, call.first_scalars, c10::kMeta);
    call.op.callBoxed(stack);
    for (const at::Tensor& x : fresh_results(call.op.schema(), stack)) {
      if (x.defined()) results.push_back(layout_of(x));
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].sizes() != call.operands[i].sizes) results.push_back(layout_of(operands[i]));
    }
  } catch (const std::exception&) {
    // The result's size depends on values, or the arguments are bad and the kernel will say so.
    results.assign(call.operands.begin(), call.operands.begin() + !call.operands.empty());
  }
  return is_small(call, results);
}

}  // namespace xlaplugin
