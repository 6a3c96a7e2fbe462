#include "aten/work.h"

#include <c10/util/accumulate.h>

namespace xlaplugin {
namespace {

constexpr int64_t kCallNs = 4000;  // The cost of the smallest call.

// Roughly the rates of two cores. Only the ratio to `cost_ns` in `tiering/policy.py` matters.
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

}  // namespace xlaplugin
