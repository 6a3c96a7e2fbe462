// Sends scaled_dot_product_attention to one fused operator, which torch would otherwise decompose.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <torch/library.h>

#include "device/device.h"
#include "device/split_mix.h"
#include "ops/named_arguments.h"

namespace at::native {
namespace {

using xlaplugin::Named;

constexpr int64_t kMaxScoresAtOnce = 1 << 26;  // As in _lowering/tiled_attention.py.

// The fused operator has no rule for `vmap`, and no forward derivative.
bool is_transformed(const Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has(FuncTorchBatched) || tensor.key_set().has(FuncTorchGradWrapper) ||
         tensor._fw_grad(0).defined();
}

// The decomposition stays for torch.func and for broadcast batches, and raises for bad arguments.
// It also serves dropout on few scores, and masks that need a gradient, where fusing gains nothing.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double>, bool enable_gqa) {
  auto fits = [&](const Tensor& tensor) {
    return tensor.dim() == 4 && !tensor.is_nested() && !is_transformed(tensor) &&
           tensor.sym_numel() != 0 && tensor.sym_size(0) == query.sym_size(0) &&
           tensor.sym_size(3) == query.sym_size(3);
  };
  auto heads_fit = [&] {
    return key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
           (enable_gqa ? query.sym_size(1) % key.sym_size(1) == 0
                       : query.sym_size(1) == key.sym_size(1));
  };
  bool gains = query.element_size() <= (xlaplugin::is_accelerator ? 2 : 4);
  auto dropout_fits = [&] {
    auto scores = query.sym_numel() / query.sym_size(3) * key.sym_size(2);
    return dropout > 0 && dropout < 1 &&
           (gains || TORCH_GUARD_OR_FALSE(scores.sym_gt(kMaxScoresAtOnce)));
  };
  auto mask_fits = [&] {
    return (gains || !mask->requires_grad()) && mask->dim() <= 4 && !is_transformed(*mask) &&
           !is_causal;
  };
  bool fused = globalContext().userEnabledOverrideableSDP() && query.is_floating_point() &&
               fits(query) && fits(key) && fits(value) && heads_fit() &&
               (dropout == 0 || dropout_fits()) && (!mask || !mask->defined() || mask_fits());
  return static_cast<int64_t>(fused ? SDPBackend::overrideable : SDPBackend::math);
}

// Where eager decomposes attention, its result is contiguous and may be changed in place.
void attention_like_eager(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Named named(op, *stack);
  Tensor mask = named.get("attn_bias", Tensor());
  bool decomposes = named["dropout_p"].toDouble() != 0 || (mask.defined() && mask.requires_grad());
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  if (decomposes) stack->front() = stack->front().toTensor().clone(MemoryFormat::Contiguous);
}

// `DropoutMask::keeps` for all the weights, from a seed on the device.
Tensor kept_weights(const Tensor& weights, const Tensor& seed, double p) {
  auto shifted = [](const Tensor& x, int by) {
    return at::bitwise_right_shift(x, by) & static_cast<int64_t>(~uint64_t{0} >> by);
  };
  Tensor index = at::arange(weights.sym_numel(), seed.options()).view_as(weights);
  Tensor state = seed + index * static_cast<int64_t>(xlaplugin::kSplitMixStep);
  for (auto [shift, factor] : xlaplugin::kSplitMixRounds) {
    state = (state ^ shifted(state, shift)) * static_cast<int64_t>(factor);
  }
  return shifted(state, 33) >= int64_t{xlaplugin::DropoutMask(p).threshold};
}

// The gradients of the query, key, value and mask, by operators that have derivatives.
std::array<Tensor, 4> differentiable_gradients(const Named& named) {
  auto wide = [&](const char* name) {
    Tensor x = named[name].toTensor();
    return x.to(toOpMathType(x.scalar_type()));
  };
  Tensor grad = wide("grad_out"), q = wide("query"), mask = named["attn_bias"].toTensor();
  int64_t group = q.size(1) / named["key"].toTensor().size(1);
  Tensor k = wide("key").repeat_interleave(group, 1), v = wide("value").repeat_interleave(group, 1);
  double scale = named.get("scale", 1 / std::sqrt(q.size(3))), p = named["dropout_p"].toDouble();
  Tensor scores = q.matmul(k.mT()) * scale;
  if (mask.defined()) scores = scores + mask;
  if (named["is_causal"].toBool()) {
    Tensor hidden = q.new_ones({q.size(2), k.size(2)}, kBool).triu(1);
    scores = scores.masked_fill(hidden, -std::numeric_limits<double>::infinity());
  }
  Tensor weights = at::_safe_softmax(scores, -1);
  Tensor seed = named["philox_seed"].toTensor();
  Tensor dropped = p == 0 ? weights : weights * kept_weights(weights, seed, p) / (1 - p);
  Tensor terms = dropped * grad.matmul(v.mT());
  Tensor d_scores = terms - weights * terms.sum(-1, /*keepdim=*/true);
  auto by_key = [&](const Tensor& x) { return x.unflatten(1, {-1, group}).sum(2); };
  bool learns_mask = named["grad_input_mask"].toBoolList()[3];
  return {d_scores.matmul(k) * scale, by_key(d_scores.mT().matmul(q)) * scale,
          by_key(dropped.mT().matmul(grad)),
          learns_mask ? sum_to(d_scores, mask.sym_sizes()) : Tensor()};
}

// Gives the fused operator the second derivative that the decomposition has.
void backward_like_eager(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Named named(op, *stack);
  if (!GradMode::is_enabled() && !is_transformed(named["grad_out"].toTensor())) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  auto gradients = differentiable_gradients(named);
  stack->assign(gradients.begin(), gradients.end());
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  using torch::CppFunction;
  m.impl("_scaled_dot_product_fused_attention_overrideable",
         CppFunction::makeFromBoxedFunction<&attention_like_eager>());
  m.impl("_scaled_dot_product_fused_attention_overrideable_backward",
         CppFunction::makeFromBoxedFunction<&backward_like_eager>());
}

}  // namespace at::native
