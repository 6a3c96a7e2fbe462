// All that the calls with one memo key have in common, from which any of them can be made again.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "aten/plan.h"

namespace xlaplugin {

using Stack = std::vector<c10::IValue>;

// Returns the seed of a random operator. It is called at most once, and only if numbers are drawn.
using Seed = c10::function_ref<uint64_t()>;

// A substitute kernel computes on CPU tensors what an operator's lowering would. It returns false,
// having changed nothing, for arguments that it leaves to the lowering.
using Substitute = bool (*)(const c10::OperatorHandle& op, Stack& stack, Seed seed);

// `name` covers all the overloads of an operator, such as "aten::rand".
void add_substitute(const std::string& name, Substitute substitute);

class Description {
 public:
  Description(const c10::OperatorHandle& op, const Policy& policy, c10::ArrayRef<c10::IValue> stack,
              const Arguments& arguments);

  // The arguments of a call that has these operands, on `device`, and these scalars.
  Stack arguments(c10::ArrayRef<at::Tensor> operands, c10::ArrayRef<int64_t> scalars,
                  c10::Device device) const;

  // Replaces the arguments, whose tensors are on the CPU, with the results. Returns false if only
  // the lowering can do this call. Must run under `OnHost`.
  bool run(Stack& stack, Seed seed) const;

  bool may_run() const {
    return is_on_device && (substitute_ || policy.dispatch == Policy::Dispatch::kKernel);
  }

  // Whether `run` is likely to return false.
  bool may_decline() const { return !may_run() || has_declined_; }

  const c10::OperatorHandle op;
  const Policy& policy;
  std::vector<Layout> operands;
  std::vector<bool> is_written;  // For each operand.
  Scalars first_scalars;
  bool is_on_device = true;  // Its tensors are all xla tensors, or CPU scalars that it only reads.

 private:
  c10::IValue without_data(const c10::IValue& argument, bool written);

  bool try_to_run(Stack& stack, Seed seed) const;

  mutable std::atomic<bool> has_declined_ = false;
  Stack pattern_;
  Substitute substitute_ = nullptr;
};

// Calls `convert` on each item of a list, or on any other value itself.
template <typename Convert>
c10::IValue map_items(const c10::IValue& value, const Convert& convert) {
  if (!value.isList()) return convert(value);
  c10::impl::GenericList mapped(value.toList().elementType());
  mapped.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(convert(item));
  return mapped;
}

// The tensors among the results that are not arguments. An undefined one keeps its place.
c10::SmallVector<at::Tensor, 3> fresh_results(const c10::FunctionSchema& schema, Stack& results);

// The argument that a return value of `schema` aliases, if any.
std::optional<size_t> aliased_argument(const c10::FunctionSchema& schema, size_t index);

}  // namespace xlaplugin
