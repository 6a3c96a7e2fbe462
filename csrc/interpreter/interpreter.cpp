#include "interpreter/interpreter.h"

#include <ATen/EmptyTensor.h>

#include "aten/description.h"
#include "aten/host.h"
#include "aten/on_host.h"
#include "aten/pieces.h"

namespace xlaplugin {
namespace {

using Tensors = c10::SmallVector<at::Tensor, 4>;

at::Tensor empty(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, dtype);
}

// Memory that a kernel may write to.
at::Tensor own(at::Tensor tensor) { return is_sole_owner(tensor) ? tensor : tensor.clone(); }

at::Tensor access(const Instruction& node, Tensors operands) {
  const Key& words = node.signature->access;
  if (words[0] == kRestore || words[0] == kEither) return std::move(operands[0]);
  auto [view, layout] = layouts_of(*node.signature);
  if (words[0] == kBlank) return empty(view.dtype, view.sizes).zero_();
  at::Tensor base = laid_out(operands[0], layout);
  operands[0].reset();
  if (words[0] == kWrite) base = own(std::move(base));
  at::Tensor part = tensor_over(base.storage(), {view.dtype, view.sizes, view.strides,
                                                 node.scalars[0], words[1] != 0, words[2] != 0});
  if (words[0] == kRead) return part.resolve_conj().resolve_neg();
  for (int64_t dim = 0; dim < part.dim(); ++dim) {
    if (part.stride(dim) != 0) continue;  // An expanded dimension is written only once.
    part = part.narrow(dim, 0, 1);
    operands[1] = operands[1].narrow(dim, 0, 1);
  }
  part.copy_(operands[1]);
  return base;
}

// The results as the plan has them, or none if the kernel's differ.
std::optional<Tensors> by_kernel(const Instruction& node, Tensors& read) {
  const Plan& plan = *node.signature->plan;
  const Description& call = *plan.description;
  // A factory such as `ones_like` looks only at the shape of its operand.
  if (!(plan.has_all_operands || plan.reads.empty()) || !call.may_run()) return std::nullopt;
  c10::SmallVector<at::Tensor, 8> operands(call.operands.size());
  for (size_t i = 0; i < read.size(); ++i) {
    at::Tensor& operand = operands[plan.reads[i]] = std::move(read[i]);
    // A copy into another layout records no node, but some kernels rely on their caller's strides.
    const Layout& layout = call.operands[plan.reads[i]];
    if (covers(whole(layout), operand.nbytes())) operand = laid_out(operand, layout);
  }
  for (const auto& [operand, resize] : plan.writes) {
    at::Tensor& target = operands[operand];
    const Layout& layout = resize ? *resize : call.operands[operand];
    target =
        target.defined() && !resize ? own(std::move(target)) : empty(layout.dtype, layout.sizes);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].defined()) operands[i] = empty(call.operands[i].dtype, call.operands[i].sizes);
  }
  Stack stack = call.arguments(operands, node.scalars, c10::kCPU);
  if (!call.run(stack, [&] { return plan.random ? node.scalars.back() : 0; })) {
    for (size_t i = 0; i < read.size(); ++i) read[i] = std::move(operands[plan.reads[i]]);
    return std::nullopt;
  }

  auto given = fresh_results(call.op.schema(), stack);
  Tensors results;
  for (size_t i = 0; i < plan.is_defined.size(); ++i) {
    if (!plan.is_defined[i]) continue;
    const Layout& layout = plan.fresh[results.size()];
    TORCH_CHECK(i < given.size());
    if (!given[i].defined()) given[i] = empty(layout.dtype, layout.sizes).zero_();
    TORCH_CHECK(given[i].scalar_type() == layout.dtype && given[i].sizes() == layout.sizes);
    results.push_back(std::move(given[i]));
  }
  for (const auto& write : plan.writes) results.push_back(std::move(operands[write.operand]));
  // The kernel would have raised if a check had failed.
  if (node.signature->effects) results.push_back(empty(c10::kBool, {}).zero_());
  return results;
}

Tensors by_program(const Instruction& node, const Tensors& operands) {
  Graph graph;
  graph.key = {1, node.signature->id};
  for (const at::Tensor& operand : operands) {
    graph.key.push_back(~static_cast<int32_t>(graph.inputs.size()));
    graph.inputs.push_back(data_of(operand));
  }
  graph.key.push_back(node.signature->results);
  for (int32_t i = 0; i < node.signature->results; ++i) graph.key.push_back(i);
  graph.key.push_back(0);
  graph.signatures = {node.signature};
  graph.sites = {0};
  graph.scalars.assign(node.scalars.begin(), node.scalars.end());
  std::vector<at::Tensor> outputs = host::run_alone(std::move(graph));
  return {outputs.begin(), outputs.end()};
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, bool may_compile)
      : graph_(graph), may_compile_(may_compile), inputs_(graph.inputs.size()) {
    Decoded decoded(graph);
    for (const auto& [signature, operands, scalars] : decoded.nodes) {
      const Plan* plan = signature->plan.get();
      // With no failure, a restore wants neither its flag nor the earlier value.
      bool restores = !plan && signature->access[0] == kRestore;
      nodes_.push_back({signature, operands.slice(restores ? 2 : 0), scalars});
      if (signature->effects ||
          (plan && (!plan->has_all_operands || plan->description->may_decline())))
        may_fail_ = nodes_.size();
    }
    outputs_ = decoded.outputs;
    values_.resize(decoded.values);
    for (const Instruction& node : nodes_) {
      for (int32_t operand : node.operands) ++slot(operand).uses;
    }
    for (int32_t output : outputs_) ++slot(output).uses;
  }

  std::vector<at::Tensor> run() {
    {
      std::lock_guard lock(trace_mutex());
      for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i].tensor = tensor_of(*graph_.inputs[i]);
    }
    auto value = values_.begin();
    for (size_t index = 0; index < nodes_.size(); ++index) {
      if (index == may_fail_) take_inputs();
      const Instruction& node = nodes_[index];
      Tensors operands;
      for (int32_t operand : node.operands) operands.push_back(take(operand));
      std::optional<Tensors> results;
      if (!node.signature->plan) {
        results.emplace().push_back(access(node, std::move(operands)));
      } else if (!(results = by_kernel(node, operands))) {
        TORCH_CHECK(may_compile_);
        results = by_program(node, operands);
      }
      for (at::Tensor& result : *results) {
        if (value->uses) value->tensor = std::move(result);
        ++value;
      }
    }
    std::vector<at::Tensor> outputs;
    for (int32_t output : outputs_) outputs.push_back(take(output));
    return outputs;
  }

  bool has_taken_inputs = false;

 private:
  struct Slot {
    at::Tensor tensor;
    int32_t uses = 0;
  };

  Slot& slot(int32_t value) { return value < 0 ? inputs_[~value] : values_[value]; }

  // Its last use gets the only reference, and so may write to it.
  at::Tensor take(int32_t value) {
    Slot& held = slot(value);
    return --held.uses ? held.tensor : std::move(held.tensor);
  }

  // Takes the memory of the inputs that no cell holds any more, so that kernels can write in place.
  // Call it only once no remaining node can fail.
  void take_inputs() {
    std::lock_guard lock(trace_mutex());
    for (const auto& data : graph_.inputs) {
      if (!data->owned || data.use_count() > 1) continue;
      data->host = {};
      has_taken_inputs = true;
    }
  }

  const Graph& graph_;
  const bool may_compile_;
  std::vector<Instruction> nodes_;
  std::vector<Slot> inputs_, values_;
  c10::ArrayRef<int32_t> outputs_;
  size_t may_fail_ = 0;  // The number of leading nodes among which one may fail.
};

}  // namespace

std::optional<std::vector<at::Tensor>> interpret(const Graph& graph, bool may_compile) {
  OnHost on_host;
  Interpreter interpreter(graph, may_compile);
  try {
    return interpreter.run();
  } catch (const c10::Error&) {
    if (interpreter.has_taken_inputs) throw;
    return std::nullopt;
  }
}

}  // namespace xlaplugin
