#include <ATen/Context.h>

#include <cfloat>
#include <cmath>

#include "aten/plan.h"
#include "aten/tensors.h"

namespace xlaplugin {
namespace {

enum Tag : int64_t { kNone, kInt, kFloat, kBool, kComplex, kSlot, kTensor, kList, kText, kOther };

int64_t bits(double value) { return std::bit_cast<int64_t>(value); }

int64_t bits(const c10::Scalar& number) {
  return number.isFloatingPoint() ? bits(number.toDouble()) : number.toLong();
}

// Eager's checks of a scalar are about its sign, or whether it fits a dtype. Keying on the range
// repeats them when they could come out differently, and still leaves the memo bounded.
int64_t range_of(double value) {
  constexpr double kBounds[] = {0, 1, 127, 255, 32767, 65504, 2147483647, FLT_MAX, DBL_MAX};
  int64_t range = 0;
  for (double bound : kBounds) range += !(std::abs(value) <= bound);
  return value < 0 ? -range : range;
}

// Complex numbers and unsigned ones past int64 do not fit a slot; they stay in the key.
bool fits_slot(const c10::Scalar& number) {
  return !number.isComplex() && number.type() != c10::ScalarType::UInt64;
}

}  // namespace

std::optional<c10::Scalar> slot_value(const c10::IValue& argument, bool allowed) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!is_cpu_scalar(tensor)) return std::nullopt;
    if (!allowed && tensor.unsafeGetTensorImpl()->is_wrapped_number()) return std::nullopt;
    if (is_plain_number(tensor)) {
      return tensor.scalar_type() == c10::kFloat ? *tensor.const_data_ptr<float>()
                                                 : *tensor.const_data_ptr<double>();
    }
    c10::Scalar number = tensor.item();
    return fits_slot(number) ? std::optional(number) : std::nullopt;
  }
  if (allowed && (argument.isDouble() || argument.isInt())) return argument.toScalar();
  return std::nullopt;
}

Arguments::Arguments(const void* op, c10::ArrayRef<c10::IValue> stack, const Policy& policy) {
  key.append({reinterpret_cast<int64_t>(op),
              static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
              at::globalContext().deterministicAlgorithms() |
                  at::globalContext().deterministicCuDNN() << 1});
  if (policy.precision) {
    // The flags that `current_precision` in `_lowering/frontend/handwritten.py` reads.
    for (auto [backend, kind] : {std::pair{at::Float32Backend::CUDA, at::Float32Op::MATMUL},
                                 std::pair{at::Float32Backend::CUDA, at::Float32Op::CONV},
                                 std::pair{at::Float32Backend::MKLDNN, at::Float32Op::MATMUL},
                                 std::pair{at::Float32Backend::MKLDNN, at::Float32Op::CONV}}) {
      key.push_back(static_cast<int64_t>(at::globalContext().float32Precision(backend, kind)));
    }
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    add(stack[i], policy.is_slot(i), policy.exact >> i & 1, false);
  }
}

void Arguments::add(const c10::IValue& argument, bool slot, bool exact, bool in_list) {
  if (auto number = slot_value(argument, slot)) {
    scalars.push_back(bits(*number));
    key.append({kSlot, static_cast<int64_t>(number->type())});
    if (argument.isTensor()) add_tensor(argument.toTensor());
    if (!in_list) key.push_back(exact ? scalars.back() : range_of(number->toDouble()));
  } else if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    add_tensor(tensor);
    if (is_xla(tensor)) operands.push_back(&tensor);
    if (is_cpu_scalar(tensor)) add_number(tensor.item());
  } else if (argument.isNone()) {
    key.push_back(kNone);
  } else if (argument.isScalar() || argument.isUnsigned()) {
    add_number(argument.toScalar());
  } else if (argument.isList()) {
    auto items = argument.toListRef();
    key.append({kList, static_cast<int64_t>(items.size())});
    for (const c10::IValue& item : items) add(item, slot, exact, true);
  } else if (argument.isString()) {
    std::string_view text = argument.toStringView();
    key.append({kText, static_cast<int64_t>(text.size())});
    key.append(text.begin(), text.end());
  } else if (argument.isDevice()) {
    if (argument.toDevice().type() == kXla) check_device(argument.toDevice());
    key.append({kOther, static_cast<int64_t>(argument.toDevice().type())});
  } else {
    TORCH_CHECK_NOT_IMPLEMENTED(argument.isGenerator(), "The xla device cannot record an argument ",
                                "of kind ", argument.tagKind());
    generator = argument.toGenerator();
    key.push_back(kNone);
  }
}

void Arguments::add_number(const c10::Scalar& number) {
  if (number.isComplex()) {
    auto value = number.toComplexDouble();
    key.append({kComplex, bits(value.real()), bits(value.imag())});
  } else if (number.type() == c10::ScalarType::UInt64) {
    key.append({kOther, static_cast<int64_t>(number.toUInt64())});
  } else {
    key.append({number.isBoolean()         ? kBool
                : number.isFloatingPoint() ? kFloat
                                           : kInt,
                bits(number)});
  }
}

void Arguments::add_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return key.push_back(kNone);
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == c10::kStrided && !tensor.is_nested(),
      "The xla device supports only dense tensors, but got one with layout ", tensor.layout());
  key.append(
      {kTensor, static_cast<int64_t>(tensor.scalar_type()) |
                    static_cast<int64_t>(tensor.device().type()) << 8 |
                    static_cast<int64_t>(tensor.unsafeGetTensorImpl()->is_wrapped_number()) << 16 |
                    tensor.dim() << 24});
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
}

}  // namespace xlaplugin
