// Substitute kernels, for operators whose CPU kernel is missing or differs from the lowering.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "ops/named_arguments.h"

namespace xlaplugin {
namespace {

using at::Tensor;

Tensor maybe(const c10::IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

Tensor plus(const Tensor& x, const c10::IValue& term) {
  return maybe(term).defined() ? x + term.toTensor() : x;
}

bool lstm_cell(const c10::OperatorHandle&, Stack& stack, Seed) {
  if (stack.size() != 5) return false;
  Tensor gates = plus(stack[0].toTensor(), stack[3]) + plus(stack[1].toTensor(), stack[4]);
  Tensor candidate = gates.chunk(4, 1)[2].tanh();
  std::vector<Tensor> part = gates.sigmoid_().chunk(4, 1);
  part[2].copy_(candidate);
  Tensor cell = (part[1] * stack[2].toTensor()).addcmul_(part[0], candidate);
  stack = {cell.tanh().mul_(part[3]), cell, gates};
  return true;
}

bool lstm_cell_backward(const c10::OperatorHandle&, Stack& stack, Seed) {
  if (stack.size() != 6) return false;
  std::vector<Tensor> part = stack[4].toTensor().chunk(4, 1);
  Tensor squashed = stack[3].toTensor().tanh();
  Tensor d_hidden = maybe(stack[0]).defined() ? stack[0].toTensor() : at::zeros_like(squashed);
  Tensor d_cell = plus(at::tanh_backward(d_hidden * part[3], squashed), stack[1]);
  Tensor gates = at::cat({at::sigmoid_backward(d_cell * part[2], part[0]),
                          at::sigmoid_backward(d_cell * stack[2].toTensor(), part[1]),
                          at::tanh_backward(d_cell * part[0], part[2]),
                          at::sigmoid_backward(d_hidden * squashed, part[3])},
                         1);
  stack = {gates, d_cell * part[1], stack[5].toBool() ? gates.sum(0) : Tensor()};
  return true;
}

bool gru_cell(const c10::OperatorHandle&, Stack& stack, Seed) {
  if (stack.size() != 5) return false;
  std::vector<Tensor> input = plus(stack[0].toTensor(), stack[3]).chunk(3, 1);
  std::vector<Tensor> state = plus(stack[1].toTensor(), stack[4]).chunk(3, 1);
  Tensor reset = (input[0] + state[0]).sigmoid_(), update = (input[1] + state[1]).sigmoid_();
  Tensor next = input[2].addcmul(reset, state[2]).tanh_(), hidden = stack[2].toTensor();
  stack = {next.addcmul(update, hidden - next),
           at::cat({reset, update, next, hidden, state[2]}, 1)};
  return true;
}

bool gru_cell_backward(const c10::OperatorHandle&, Stack& stack, Seed) {
  if (stack.size() != 3) return false;
  Tensor grad = stack[0].toTensor();
  std::vector<Tensor> saved = stack[1].toTensor().chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &next = saved[2];
  Tensor d_next = at::tanh_backward(grad * (1 - update), next);
  Tensor d_reset = at::sigmoid_backward(d_next * saved[4], reset);
  Tensor d_update = at::sigmoid_backward(grad * (saved[3] - next), update);
  Tensor input = at::cat({d_reset, d_update, d_next}, 1);
  Tensor state = at::cat({d_reset, d_update, d_next * reset}, 1);
  bool has_bias = stack[2].toBool();
  stack = {input, state, grad * update, has_bias ? input.sum(0) : Tensor(),
           has_bias ? state.sum(0) : Tensor()};
  return true;
}

// The CPU's kernels assume that each gradient and state has the strides of its parameter.
bool fused_optimizer(const c10::OperatorHandle& op, Stack& stack, Seed) {
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::vector<Tensor> params = stack[0].toTensorVector();
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (!stack[i].isTensorList() || !argument.alias_info()) continue;
    std::vector<Tensor> list = stack[i].toTensorVector();
    if (!list.empty() && list.size() != params.size()) return false;
    for (size_t j = 0; j < list.size(); ++j) {
      if (list[j].sizes() != params[j].sizes() || list[j].dtype() != params[j].dtype())
        return false;
      bool agree =
          (list[j].is_contiguous() && params[j].is_contiguous()) ||
          (list[j].strides() == params[j].strides() && list[j].is_non_overlapping_and_dense());
      if (agree) continue;
      Tensor copy = at::empty_like(params[j]).copy_(list[j]);
      // Gradients change only when they are unscaled, and may otherwise be expanded.
      if (argument.name() != "grads" || maybe(Named(op, stack)["grad_scale"]).defined()) {
        copies.emplace_back(list[j], copy);
      }
      list[j] = copy;
    }
    stack[i] = list;
  }
  // The CPU kernel needs float32 step counts, and the device's may be float64.
  if (auto index = op.schema().argumentIndexWithName("state_steps")) {
    stack[*index] = map_items(
        stack[*index], [](const c10::IValue& step) { return step.toTensor().to(c10::kFloat); });
  }
  op.callBoxed(stack);
  for (const auto& [original, copy] : copies) original.copy_(copy);
  return true;
}

// In half precision the CPU's kernel gives NaN.
bool matrix_exp(const c10::OperatorHandle& op, Stack& stack, Seed) {
  if (stack[0].toTensor().element_size() < 4) return false;
  op.callBoxed(stack);
  return true;
}

// CUDA's kernel accepts integers, and libraries pass them on any device but the CPU.
bool histc(const c10::OperatorHandle& op, Stack& stack, Seed) {
  c10::ScalarType dtype = stack[0].toTensor().scalar_type();
  bool is_integer = c10::isIntegralType(dtype, /*includeBool=*/false) && stack.size() == 4;
  if (is_integer) stack[0] = stack[0].toTensor().to(c10::kDouble);
  op.callBoxed(stack);
  if (is_integer) stack[0] = stack[0].toTensor().to(c10::kLong).to(dtype);
  return true;
}

bool barrier(const c10::OperatorHandle&, Stack&, Seed) { return true; }

[[maybe_unused]] const bool registered = [] {
  add_substitute("aten::_thnn_fused_lstm_cell", lstm_cell);
  add_substitute("aten::_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  add_substitute("aten::_thnn_fused_gru_cell", gru_cell);
  add_substitute("aten::_thnn_fused_gru_cell_backward", gru_cell_backward);
  for (const char* name : {"aten::_fused_adam_", "aten::_fused_adamw_", "aten::_fused_sgd_"}) {
    add_substitute(name, fused_optimizer);
  }
  add_substitute("aten::linalg_matrix_exp", matrix_exp);
  add_substitute("aten::histc", histc);
  add_substitute("xlaplugin::barrier", barrier);
  return true;
}();

}  // namespace
}  // namespace xlaplugin
