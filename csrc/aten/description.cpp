#include "aten/description.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>

#include "aten/tensors.h"

namespace xlaplugin {
namespace {

auto& substitutes() {
  static auto& table = *new std::unordered_map<std::string, Substitute>;
  return table;
}

// Stands for each xla tensor in a pattern.
const at::Tensor& operand_mark() {
  static auto& mark = *new at::Tensor(at::detail::empty_meta({0}, c10::kByte));
  return mark;
}

at::Tensor scalar_like(const at::Tensor& example, const c10::Scalar& number) {
  at::Tensor made = at::detail::scalar_tensor_static(number, example.scalar_type(), c10::kCPU);
  made.unsafeGetTensorImpl()->set_wrapped_number(
      example.unsafeGetTensorImpl()->is_wrapped_number());
  return made;
}

bool is_narrow(const Layout& layout) { return c10::isReducedFloatingType(layout.dtype); }

}  // namespace

void add_substitute(const std::string& name, Substitute substitute) {
  substitutes()[name] = substitute;
}

Description::Description(const c10::OperatorHandle& op, const Policy& policy,
                         c10::ArrayRef<c10::IValue> stack, const Arguments& arguments)
    : op(op), policy(policy), first_scalars(arguments.scalars) {
  pattern_.reserve(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    auto convert = [&](const c10::IValue& item) {
      return without_data(item, policy.writes >> i & 1);
    };
    pattern_.push_back(map_items(stack[i], convert));
  }
  if (auto found = substitutes().find(op.operator_name().name); found != substitutes().end()) {
    substitute_ = found->second;
  }
}

c10::IValue Description::without_data(const c10::IValue& argument, bool written) {
  if (argument.isGenerator()) return {};
  if (!argument.isTensor() || !argument.toTensor().defined()) return argument;
  const at::Tensor& tensor = argument.toTensor();
  if (is_xla(tensor)) {
    operands.push_back(layout_of(tensor));
    is_written.push_back(written);
    return operand_mark();
  }
  is_on_device &= is_cpu_scalar(tensor) && !written;
  return is_cpu_scalar(tensor) ? scalar_like(tensor, tensor.item()) : at::Tensor();
}

Stack Description::arguments(c10::ArrayRef<at::Tensor> tensors, c10::ArrayRef<int64_t> scalars,
                             c10::Device device) const {
  auto tensor = tensors.begin();
  auto scalar = scalars.begin();
  Stack stack;
  stack.reserve(pattern_.size());
  for (size_t i = 0; i < pattern_.size(); ++i) {
    stack.push_back(map_items(pattern_[i], [&](const c10::IValue& item) -> c10::IValue {
      if (item.isTensor() && item.toTensor().is_same(operand_mark())) return *tensor++;
      if (item.isDevice() && item.toDevice().type() == kXla) return device;
      auto example = slot_value(item, policy.is_slot(i));
      if (!example) return item;
      int64_t bits = *scalar++;
      c10::Scalar number =
          example->isFloatingPoint() ? std::bit_cast<double>(bits) : c10::Scalar(bits);
      return item.isTensor() ? scalar_like(item.toTensor(), number) : c10::IValue(number);
    }));
  }
  return stack;
}

bool Description::run(Stack& stack, Seed seed) const {
  if (may_run() && try_to_run(stack, seed)) return true;
  has_declined_ = true;
  return false;
}

bool Description::try_to_run(Stack& stack, Seed seed) const {
  try {
    if (substitute_) return substitute_(op, stack, seed);
    op.callBoxed(stack);
    return true;
  } catch (const c10::NotImplementedError&) {
    return false;
  } catch (const c10::IndexError&) {
    throw;
  } catch (const c10::Error& error) {
    std::string_view text = error.what_without_backtrace();
    TORCH_CHECK_WITH(OutOfMemoryError, text.find("can't allocate memory") == text.npos,
                     "The xla device is out of memory. ", text);
    // As on a GPU, some operators take half precision that the CPU's kernels refuse.
    if (std::ranges::any_of(operands, is_narrow)) return false;
    throw;
  }
}

c10::SmallVector<at::Tensor, 3> fresh_results(const c10::FunctionSchema& schema, Stack& results) {
  c10::SmallVector<at::Tensor, 3> fresh;
  for (size_t i = 0; i < results.size(); ++i) {
    if (schema.returns()[i].alias_info()) continue;
    if (results[i].isTensor()) {
      fresh.push_back(results[i].toTensor());
    } else if (results[i].isTensorList()) {
      for (const c10::IValue& item : results[i].toListRef()) fresh.push_back(item.toTensor());
    }
  }
  return fresh;
}

std::optional<size_t> aliased_argument(const c10::FunctionSchema& schema, size_t index) {
  const c10::AliasInfo* alias = schema.returns()[index].alias_info();
  for (size_t i = 0; alias && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other && *other == *alias) return i;
  }
  return std::nullopt;
}

}  // namespace xlaplugin
