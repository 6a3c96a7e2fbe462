// The fused attention operator and its backward, for the interpreter.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "cpu/short_attention.h"
#include "device/split_mix.h"
#include "ops/named_arguments.h"

namespace xlaplugin {
namespace {

at::Tensor by_rows(const c10::IValue& value, c10::ScalarType dtype) {
  at::Tensor x = value.toTensor().to(dtype);
  return x.stride(-1) == 1 ? x : x.clone(c10::MemoryFormat::Contiguous);
}

Attention attention_of(const Named& named, c10::ScalarType dtype) {
  at::Tensor q = by_rows(named["query"], dtype), k = by_rows(named["key"], dtype);
  std::optional<at::Tensor> dense;
  if (at::Tensor mask = named.get("attn_bias", at::Tensor()); mask.defined()) {
    while (mask.dim() < 4) mask = mask.unsqueeze(0);
    // This throws if the mask does not broadcast.
    mask.expand({q.size(0), q.size(1), q.size(2), k.size(2)});
    dense = mask.to(dtype).expand({-1, -1, -1, k.size(2)}).contiguous();
  }
  return {q,
          k,
          by_rows(named["value"], dtype),
          dense,
          std::nullopt,
          named["dropout_p"].toDouble(),
          named.get("scale", 1 / std::sqrt(q.size(3))),
          named["is_causal"].toBool()};
}

// As `row_seeds` in `_lowering/ops/random.py`.
at::Tensor row_seeds(const Attention& call, uint64_t seed) {
  at::Tensor seeds = at::empty(call.q.sizes().slice(0, 3), c10::kLong);
  auto* each = seeds.mutable_data_ptr<int64_t>();
  for (int64_t row = 0, rows = seeds.numel(), keys = call.k.size(2); row < rows; ++row) {
    each[row] = static_cast<int64_t>(seed + row * keys * kSplitMixStep);
  }
  return seeds;
}

// What eager would give to ATen's flash kernel goes there, and so has eager's bits.
bool attention(const c10::OperatorHandle& op, Stack& stack, Seed draw) {
  Named named(op, stack);
  auto dtype = named["query"].toTensor().scalar_type();
  bool drops = named["dropout_p"].toDouble() != 0;
  if (drops && dtype == c10::kDouble) return false;
  Attention call = attention_of(named, drops ? c10::kFloat : dtype);
  uint64_t seed = drops ? draw() : 0;
  if (drops) call.seeds = row_seeds(call, seed);
  auto [y, log_total] = drops ? call.forward()
                              : at::_scaled_dot_product_flash_attention_for_cpu(
                                    call.q, call.k, call.v, 0, call.causal, call.mask, call.scale);
  at::Tensor none, saved = at::full({}, static_cast<int64_t>(seed), c10::kLong);
  stack = {y.to(dtype), log_total.contiguous(), none, none, call.q.size(2), call.k.size(2),
           saved,       saved.new_zeros({}),    none};
  return true;
}

bool attention_backward(const c10::OperatorHandle& op, Stack& stack, Seed) {
  Named named(op, stack);
  auto dtype = named["query"].toTensor().scalar_type();
  bool drops = named["dropout_p"].toDouble() != 0;
  bool learns_mask = named["grad_input_mask"].toBoolList()[3], is_own = drops || learns_mask;
  if (is_own && dtype == c10::kDouble) return false;
  auto wide = is_own ? c10::kFloat : dtype;
  Attention call = attention_of(named, wide);
  at::Tensor grad = by_rows(named["grad_out"], wide), y = by_rows(named["out"], wide);
  at::Tensor log_total = named["logsumexp"].toTensor(), d_mask;
  if (!is_own) {
    auto [d_query, d_key, d_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, call.q, call.k, call.v, y, log_total, 0, call.causal, call.mask, call.scale);
    stack = {std::move(d_query), std::move(d_key), std::move(d_value), d_mask};
    return true;
  }
  if (drops) call.seeds = row_seeds(call, named["philox_seed"].toTensor().item<int64_t>());
  auto found = call.backward(grad, y, log_total, learns_mask);
  if (at::Tensor mask = named["attn_bias"].toTensor(); learns_mask) {
    d_mask = at::sum_to(found[3], mask.sizes()).to(mask.scalar_type());
  }
  stack = {found[0].to(dtype), found[1].to(dtype), found[2].to(dtype), d_mask};
  return true;
}

[[maybe_unused]] const bool has_attention = [] {
  add_substitute("aten::_scaled_dot_product_fused_attention_overrideable", attention);
  add_substitute("aten::_scaled_dot_product_fused_attention_overrideable_backward",
                 attention_backward);
  return true;
}();

}  // namespace
}  // namespace xlaplugin
