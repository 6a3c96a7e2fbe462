// torch's fused recurrent cells have no forward derivative, so dual tensors get a decomposition.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include <algorithm>

namespace xlaplugin {
namespace {

using Parts = std::vector<at::Tensor>;

// Both return the results of the fused operator, whose last is the workspace for backward.
Parts gru_cell(const Parts& input_gates, const Parts& hidden_gates, const at::Tensor& hidden) {
  at::Tensor r = (input_gates[0] + hidden_gates[0]).sigmoid();
  at::Tensor z = (input_gates[1] + hidden_gates[1]).sigmoid();
  at::Tensor n = (input_gates[2] + r * hidden_gates[2]).tanh();
  return {n + z * (hidden - n), at::cat({r, z, n, hidden, hidden_gates[2]}, 1)};
}

Parts lstm_cell(const Parts& input_gates, const Parts& hidden_gates, const at::Tensor& cell) {
  auto gate = [&](int index) { return input_gates[index] + hidden_gates[index]; };
  at::Tensor i = gate(0).sigmoid(), f = gate(1).sigmoid(), g = gate(2).tanh();
  at::Tensor o = gate(3).sigmoid(), next = f * cell + i * g;
  return {o * next.tanh(), next, at::cat({i, f, g, o}, 1)};
}

template <auto cell, int gates>
void fused_unless_dual(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto is_given = [](const c10::IValue& x) { return x.isTensor() && x.toTensor().defined(); };
  auto is_dual = [&](const auto& x) { return is_given(x) && x.toTensor()._fw_grad(0).defined(); };
  if (std::ranges::none_of(torch::jit::last(*stack, 5), is_dual)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  auto arguments = torch::jit::pop(*stack, 5);
  auto biased = [&](int index) {
    const c10::IValue& bias = arguments[index + 3];
    const at::Tensor& x = arguments[index].toTensor();
    return (is_given(bias) ? x + bias.toTensor() : x).chunk(gates, 1);
  };
  for (at::Tensor& result : cell(biased(0), biased(1), arguments[2].toTensor())) {
    stack->push_back(std::move(result));
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  using torch::CppFunction;
  m.impl("_thnn_fused_gru_cell",
         CppFunction::makeFromBoxedFunction<&fused_unless_dual<gru_cell, 3>>());
  m.impl("_thnn_fused_lstm_cell",
         CppFunction::makeFromBoxedFunction<&fused_unless_dual<lstm_cell, 4>>());
}

}  // namespace xlaplugin
