// Substitutes that draw the same numbers as `_lowering/ops/random.py`. Except for dropout, that
// uses `jax.random` with a Philox 4x32-10 key (Salmon, Moraes, Dror and Shaw, 2011).
#include <ATen/TensorIterator.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <array>
#include <cmath>

#include "device/split_mix.h"
#include "ops/named_arguments.h"

namespace xlaplugin {
namespace {

using Words = std::array<uint32_t, 4>;

Words philox(uint64_t key, Words x) {
  auto k0 = static_cast<uint32_t>(key), k1 = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    uint64_t first = uint64_t{0xD2511F53} * x[0], second = uint64_t{0xCD9E8D57} * x[2];
    x = {static_cast<uint32_t>(second >> 32) ^ x[1] ^ k0, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ x[3] ^ k1, static_cast<uint32_t>(first)};
  }
  return x;
}

Words words_at(uint64_t key, uint64_t index) {
  return philox(key, {static_cast<uint32_t>(index >> 32), static_cast<uint32_t>(index), 0, 0});
}

uint64_t bits64(uint64_t key, uint64_t index) {
  Words x = words_at(key, index);
  return uint64_t{x[0]} << 32 | x[1];
}

// A contiguous tensor whose element i is `element(i)`.
template <typename T, typename Element>
at::Tensor generate(c10::IntArrayRef sizes, const Element& element) {
  at::Tensor result = at::empty(sizes, c10::CppTypeToScalarType<T>::value);
  T* data = result.mutable_data_ptr<T>();
  // The iterator shares the work among torch's threads, without OpenMP in this build.
  auto iterator = at::TensorIteratorConfig()
                      .check_all_same_dtype(false)
                      .resize_outputs(false)
                      .add_output(result)
                      .build();
  iterator.for_each([&](char** first, const int64_t*, int64_t count, int64_t /*rows: 1*/) {
    int64_t begin = reinterpret_cast<T*>(first[0]) - data;
    for (int64_t i = begin; i < begin + count; ++i) data[i] = element(i);
  });
  return result;
}

// In [0, 1), as float32 unless `dtype` is float64.
at::Tensor unit(uint64_t key, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  if (dtype == c10::kDouble) {
    return generate<double>(sizes, [=](int64_t i) { return (bits64(key, i) >> 12) * 0x1p-52; });
  }
  return generate<float>(sizes, [=](int64_t i) {
    Words x = words_at(key, i);
    return static_cast<int32_t>((x[0] ^ x[1] ^ x[2] ^ x[3]) >> 9) * 0x1p-23f;
  });
}

// Runs a sampler for any of its overloads. `values(target, key)` need not have the target's dtype.
template <typename Values>
bool draw(const c10::OperatorHandle& op, Stack& stack, Seed seed, bool is_for_floats,
          const Values& values) {
  Named named(op, stack);
  if (op.schema().arguments().back().is_out()) return false;
  at::Tensor target = named.get("self", at::Tensor());
  auto dtype = named.get("dtype", target.defined() ? target.scalar_type()
                                  : is_for_floats  ? c10::get_default_dtype_as_scalartype()
                                                   : c10::kLong);
  bool is_float = c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
  if (is_for_floats ? !is_float : dtype != c10::kLong) return false;
  if (!target.defined()) {
    target = at::empty(named["size"].toIntVector(), dtype);
  } else if (!op.schema().is_mutable()) {
    target = at::empty_like(target, dtype, named["memory_format"].toOptional<c10::MemoryFormat>());
  }
  if (target.numel()) target.copy_(values(target, seed()));
  stack = {target};
  return true;
}

bool uniform(const c10::OperatorHandle& op, Stack& stack, Seed seed) {
  double low = Named(op, stack).get("from", 0.0), high = Named(op, stack).get("to", 1.0);
  // Larger bounds may not fit the dtype. The planner raises the error for that.
  if (!(low <= high && low > -3e4 && high < 3e4)) return false;
  return draw(op, stack, seed, true, [&](const at::Tensor& target, uint64_t key) {
    auto dtype = target.scalar_type();
    at::Tensor values = unit(key, target.sizes(), dtype).mul_(high - low).add_(low).to(dtype);
    return values.masked_fill_(values == high, low);  // Rounding can reach the open end.
  });
}

bool normal(const c10::OperatorHandle& op, Stack& stack, Seed seed) {
  double mean = Named(op, stack).get("mean", 0.0), std = Named(op, stack).get("std", 1.0);
  if (!(std >= 0)) return false;
  return draw(op, stack, seed, true, [&](const at::Tensor& target, uint64_t key) {
    at::Tensor values = unit(key, target.sizes(), target.scalar_type());
    double least = values.element_size() == 8 ? -1 + 0x1p-53 : -1 + 0x1p-24;
    return values.mul_(2).add_(least).erfinv_().mul_(M_SQRT2).mul_(std).add_(mean);
  });
}

bool bernoulli(const c10::OperatorHandle& op, Stack& stack, Seed seed) {
  Named named(op, stack);
  c10::IValue given = named["p"].isNone() ? named["self"] : named["p"];
  at::Tensor p =
      given.isTensor() ? given.toTensor() : at::empty({}, c10::kDouble).fill_(given.toDouble());
  if (!p.is_floating_point() || !((p >= 0) & (p <= 1)).all().item<bool>()) return false;
  p = given.isTensor() && p.element_size() == 8 ? p : p.to(c10::kFloat);
  return draw(op, stack, seed, true, [&](const at::Tensor& target, uint64_t key) {
    return unit(key, target.sizes(), c10::kFloat).to(p.scalar_type()) < p;
  });
}

bool integers(const c10::OperatorHandle& op, Stack& stack, Seed seed) {
  Named named(op, stack);
  if (!named["high"].isInt()) return false;
  int64_t low = named.get("low", int64_t{0}), high = named["high"].toInt();
  if (low >= high) return false;
  return draw(op, stack, seed, false, [&](const at::Tensor& target, uint64_t key) {
    auto split = [&](uint32_t index) {
      Words x = philox(key, {0, 0, 0, index});
      return uint64_t{x[1]} << 32 | x[0];
    };
    // Two words make one number of 128 bits, which is reduced in the wrapping arithmetic of 64.
    uint64_t upper = split(0), lower = split(1), span = static_cast<uint64_t>(high) - low;
    uint64_t root = (uint64_t{1} << 32) % span, weight = root * root % span;
    return generate<int64_t>(target.sizes(), [=](int64_t i) {
      return low + (bits64(upper, i) % span * weight + bits64(lower, i) % span) % span;
    });
  });
}

bool dropout(const c10::OperatorHandle&, Stack& stack, Seed seed) {
  if (stack.size() != 3) return false;
  at::Tensor x = stack[0].toTensor();
  double p = stack[1].toDouble();
  bool is_training = stack[2].toOptional<bool>().value_or(true);
  if (!(p >= 0 && p <= 1) || !is_training || !x.is_floating_point() || !x.numel()) return false;
  at::Tensor kept = generate<bool>(
      x.sizes(), [mask = DropoutMask(p), key = seed()](int64_t i) { return mask.keeps(key, i); });
  if (!x.is_contiguous()) kept = at::empty_like(x, c10::kBool).copy_(kept);
  double scale = p == 1 ? 0 : x.element_size() == 8 ? 1 / (1 - p) : 1 / static_cast<float>(1 - p);
  // Multiplying by bytes is vectorised, and by bools is not.
  stack = {x.mul(kept.view(c10::kByte)).mul_(scale), kept};
  return true;
}

[[maybe_unused]] const bool has_samplers = [] {
  for (auto [substitute, names] :
       std::initializer_list<std::pair<Substitute, std::vector<std::string>>>{
           {uniform, {"uniform", "uniform_", "rand", "rand_like"}},
           {normal, {"normal_", "normal_functional", "randn", "randn_like"}},
           {bernoulli, {"bernoulli", "bernoulli_"}},
           {integers, {"randint", "randint_like"}},
           {dropout, {"native_dropout"}},
       }) {
    for (const std::string& name : names) add_substitute("aten::" + name, substitute);
  }
  return true;
}();

}  // namespace
}  // namespace xlaplugin
