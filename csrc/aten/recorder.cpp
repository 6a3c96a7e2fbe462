#include "aten/recorder.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <c10/core/AutogradState.h>
#include <torch/library.h>

#include "aten/checks.h"
#include "aten/eager_dispatch.h"
#include "aten/host.h"
#include "aten/observation.h"
#include "aten/op_log.h"
#include "aten/replay.h"
#include "aten/statistics.h"
#include "aten/tensors.h"
#include "aten/untraced.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

// Null if there is none yet.
std::shared_ptr<const Plan> known_plan(const Entry& entry, bool may_interpret) {
  std::lock_guard lock(trace_mutex());
  bool follows_kernel = entry.like_kernel && (may_interpret || has_own_step());
  return follows_kernel ? entry.like_kernel : entry.plan;
}

// One node reads all its operands before it writes any, while eager goes tensor by tensor. The two
// differ only if a written storage appears twice.
bool writes_shared_storage(const Plan& plan, const Arguments& arguments) {
  static uint64_t last_stamp = 0;
  std::lock_guard lock(trace_mutex());
  uint64_t stamp = ++last_stamp;
  for (const auto& write : plan.writes) {
    Cell& cell = cell_of(*arguments.operands[write.operand]);
    if (std::exchange(cell.stamp, stamp) == stamp) return true;
  }
  size_t uses = 0;
  for (const at::Tensor* operand : arguments.operands) uses += cell_of(*operand).stamp == stamp;
  return uses > plan.writes.size();
}

// Whether a written operand overlaps another, unlike parts of a flat buffer. It may err towards
// yes.
bool writes_overlap(const Plan& plan, const Arguments& arguments) {
  std::vector<std::tuple<const Cell*, size_t, size_t, bool>> spans;
  for (const at::Tensor* x : arguments.operands) {
    spans.emplace_back(&cell_of(*x), x->storage_offset() * x->itemsize(), bytes_needed(*x), false);
  }
  for (const auto& write : plan.writes) std::get<bool>(spans[write.operand]) = true;
  std::ranges::sort(spans);
  const Cell* last = nullptr;
  size_t used = 0, written = 0;  // How far the earlier spans of that cell reach.
  for (auto [cell, begin, end, writes] : spans) {
    if (std::exchange(last, cell) != cell) used = written = 0;
    if (begin < (writes ? used : written)) return true;
    used = std::max(used, end), written = std::max(written, writes ? end : 0);
  }
  return false;
}

// Calls a fused optimizer once for each parameter. Its first list has the parameters, and the other
// lists match it.
void step_one_by_one(const c10::OperatorHandle& op, const Stack& whole) {
  for (size_t i = 0; i < whole[0].toListRef().size(); ++i) {
    Stack one = whole;
    for (c10::IValue& item : one) {
      if (!item.isTensorList() || item.toListRef().empty()) continue;
      item = std::vector<at::Tensor>{item.toListRef()[i].toTensor()};
    }
    op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, one);
  }
}

void check_overlap(const Plan& plan, const Arguments& arguments, const Policy& policy) {
  if (!policy.pointwise) return;
  for (const auto& write : plan.writes) {
    for (const at::Tensor* operand : arguments.operands) {
      at::assert_no_partial_overlap(*arguments.operands[write.operand], *operand);
    }
  }
}

// Records the node and returns its fresh tensors.
c10::SmallVector<at::Tensor, 3> record(const Plan& plan, Arguments& arguments, Checking checking,
                                       Entry* logged) {
  bool is_real = !is_tracing() && !is_retracing();
  if (plan.random) {
    // A traced function gets its seeds from the node that it becomes.
    if (is_real && is_capturing_graph) note_draw(arguments.generator);
    uint64_t seed = is_real ? draw_seed(arguments.generator) : 0;
    arguments.scalars.push_back(static_cast<int64_t>(seed));
  }
  int32_t site = is_real ? current_site() : 0;

  c10::SmallVector<at::Tensor, 3> fresh;
  for (const Layout& layout : plan.fresh) fresh.push_back(allocate(layout));
  // An `out=` tensor may also be an input, which is read in the shape that it had.
  c10::SmallVector<const at::Tensor*, 8> operands = arguments.operands;
  std::vector<at::Tensor> originals;
  for (const auto& write : plan.writes) {
    if (!write.resize) continue;
    const at::Tensor& out = *arguments.operands[write.operand];
    at::native::resize_output_check(out, write.resize->sizes);
    originals.reserve(plan.writes.size());
    originals.push_back(out.alias());
    for (auto& operand : operands) {
      if (operand->is_same(out)) operand = &originals.back();
    }
    resize(out, write.resize->sizes, write.resize->strides);
  }

  std::lock_guard lock(trace_mutex());
  Values values;
  values.reserve(plan.reads.size());
  const Policy& policy = plan.description->policy;
  if (policy.communicates) {
    step_trace().has_collective = true;
    // Even in backward, the other ranks get zeros for the gradient of a call that has failed.
    for (const at::Tensor* operand : operands) {
      if (Cell& cell = cell_of(*operand); cell.is_gradient) cell.protect();
    }
  }
  for (int32_t operand : plan.reads) values.push_back(read(*operands[operand]));
  // A traced function's checks are decided for the one node that it becomes.
  bool has_checks = plan.flagged && !is_tracing();
  bool is_flagged = checking != Checking::kNone;
  Value result = current_trace().add(!has_checks  ? plan.signature
                                     : is_flagged ? plan.flagged
                                                  : plan.unchecked,
                                     std::move(values), std::move(arguments.scalars));
  if (is_flagged) step_trace().add_late_check({result.node, plan.signature->results});
  result.node->site = site;
  if (plan.random && is_real && is_capturing_graph) note_random_node(*result.node);
  current_trace().needs_compile |= policy.dispatch == Policy::Dispatch::kInAStep;
  if (logged) log_recorded(*logged);
  for (const at::Tensor& tensor : fresh) {
    cell_of(tensor).write(geometry_of(tensor), result);
    ++result.index;
  }
  for (const auto& written : plan.writes) {
    write(*arguments.operands[written.operand], result);
    ++result.index;
  }
  return fresh;
}

void replace_arguments(torch::jit::Stack* stack, size_t count, const Plan& plan,
                       c10::SmallVector<at::Tensor, 3> fresh) {
  using Kind = Plan::Return::Kind;
  c10::SmallVector<c10::IValue, 3> results;
  auto next = std::make_move_iterator(fresh.begin());
  for (auto [kind, value] : plan.returns) {
    switch (kind) {
      case Kind::kUndefined:
        results.emplace_back(at::Tensor());
        break;
      case Kind::kTensor:
        results.emplace_back(*next++);
        break;
      case Kind::kList:
        results.emplace_back(std::vector<at::Tensor>(next, next + value));
        next += value;
        break;
      case Kind::kArgument:
        results.push_back(torch::jit::peek(*stack, value, count));
        break;
      case Kind::kInt:
        results.emplace_back(value);
        break;
    }
  }
  torch::jit::drop(*stack, count);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

}  // namespace

const Policy& Recorder::policy(const c10::OperatorHandle& op) {
  // No lock may be held across Python. Threads that race here get equal answers.
  if (!policy_) policy_ = new Policy(host::policy(op));
  return *policy_;
}

void Recorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet,
                          torch::jit::Stack* stack) {
  int64_t start = now_ns();
  // Backward only records, so autograd's device thread would add a hop and gain nothing. It can
  // also abort the process, by taking the GIL while the interpreter exits.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);

  if (is_jit_traced() && op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }

  const Policy& policy = this->policy(op);
  if (policy.dispatch == Policy::Dispatch::kOnCopies) return run_on_cpu(op, stack);
  size_t count = op.schema().arguments().size();
  Arguments arguments(this, torch::jit::last(*stack, count), policy);
  auto entry = entry_of(op, policy, torch::jit::last(*stack, count), arguments);
  Activity activity;
  bool may_interpret = interprets();
  if (may_interpret && dispatch_eagerly(entry, arguments, stack, start)) return void(++calls_);
  // A replay is interpreted until its program is ready, if the calls before the capture were.
  if (current_stand_ins() && entry->results) prepare_to_record(*entry);
  auto plan = known_plan(*entry, may_interpret);
  if (!plan) plan = plan_of(*entry, torch::jit::last(*stack, count));

  if (plan->route == Plan::Route::kFallback) {
    run_on_cpu(op, stack);
    if (!plan->warning.empty()) TORCH_WARN(plan->warning);
    return;
  }
  if (plan->route == Plan::Route::kRewrite) {
    host::rewrite(*plan->kernel, op, stack);
  } else if (policy.foreach && writes_shared_storage(*plan, arguments)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  } else if (policy.steps_parameters && writes_shared_storage(*plan, arguments) &&
             writes_overlap(*plan, arguments) &&
             stack->at(stack->size() - count).toListRef().size() > 1) {
    step_one_by_one(op, torch::jit::pop(*stack, count));
  } else {
    check_overlap(*plan, arguments, policy);
    bool has_checks = plan->flagged && !is_tracing();
    Checking checking = has_checks ? decide_checks(*plan, arguments) : Checking::kNone;
    auto fresh = record(*plan, arguments, checking, may_interpret ? entry.get() : nullptr);
    if (checking == Checking::kNow) {
      int32_t false_alarms = plan->signature->false_alarms.exchange(0);
      host::raise_failed_checks();
      plan->signature->false_alarms = false_alarms;
    }
    // Autograd leaves the versions of a list's tensors to the kernel.
    if (policy.foreach) {
      for (const auto& write : plan->writes) {
        arguments.operands[write.operand]->unsafeGetTensorImpl()->bump_version();
      }
    }
    replace_arguments(stack, count, *plan, std::move(fresh));
  }
  if (is_tracing() || is_retracing()) return;
  ++calls_;
  static Metric& tracing = metric("LazyTracing");
  if (int64_t end = now_ns(); plan->route == Plan::Route::kRecord)
    sample(tracing, end - start, end);
  cut_if_full();
}

bool Recorder::try_eagerly(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  int64_t start = now_ns();
  Arguments arguments(this, *stack, policy(op));
  auto entry = entry_of(op, policy(op), *stack, arguments);
  Activity activity;
  if (dispatch_eagerly(entry, arguments, stack, start)) return true;
  std::lock_guard lock(trace_mutex());
  log_recorded(*entry);
  return false;
}

std::unique_ptr<Recorder> make_recorder(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return std::make_unique<Recorder>(counter("xla::" + name.substr(name.find("::") + 2)));
}

void register_recorder(const std::vector<std::string>& names) {
  static auto& libraries = *new std::unordered_map<std::string, torch::Library>;
  for (const std::string& name : names) {
    size_t dot = name.find('.');
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
        name.substr(0, dot).c_str(), dot == name.npos ? "" : name.c_str() + dot + 1);
    std::string space = name.substr(0, name.find(':'));
    auto [entry, _] = libraries.try_emplace(space, torch::Library::IMPL, space,
                                            c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
    entry->second.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(make_recorder(op)));
  }
}

void cut_if_full() {
  if (is_tracing() || has_own_step()) return;
  {
    std::lock_guard lock(trace_mutex());
    if (!step_trace().is_full()) return;
  }
  host::cut_full_trace();
}

}  // namespace xlaplugin
