#include "trace/trace.h"

#include <ATen/ceil_div.h>
#include <torch/csrc/autograd/function.h>
#include <unistd.h>

namespace xlaplugin {
namespace {

constexpr size_t kMinNodesToSplit = 1 << 13;
constexpr size_t kNodesInAPiece = 1 << 9;
constexpr size_t kNodesInAnIrregularPiece = 1 << 11;

thread_local std::vector<std::unique_ptr<Trace>> tracing_stack;

thread_local Trace* own_step = nullptr;

// As `threading.get_native_id` gives it.
thread_local const int32_t thread_id = gettid();

// The shortest period of `ids`, from the Knuth-Morris-Pratt table of borders.
size_t period_of(c10::ArrayRef<int32_t> ids) {
  std::vector<size_t> border(ids.size(), 0);
  for (size_t i = 1; i < ids.size(); ++i) {
    size_t length = border[i - 1];
    while (length > 0 && ids[i] != ids[length]) length = border[length - 1];
    border[i] = length + (ids[i] == ids[length]);
  }
  return ids.size() - border.back();
}

}  // namespace

// Recursion through `operands` would overflow the stack on a long chain.
Node::~Node() {
  c10::SmallVector<c10::intrusive_ptr<Node>, 8> orphans;
  auto disown = [&](Values& values) {
    for (Value& value : values) {
      if (value.node.use_count() == 1) orphans.push_back(std::move(value.node));
      value.node.reset();
    }
  };
  disown(operands);
  while (!orphans.empty()) disown(orphans.pop_back_val()->operands);
}

std::mutex& trace_mutex() {
  static auto& mutex = *new std::mutex;
  return mutex;
}

Value Trace::add(std::shared_ptr<const Signature> signature, Values operands, Scalars scalars) {
  auto node = c10::make_intrusive<Node>();
  node->position = std::ssize(ids);
  ids.push_back(signature->id);
  if (signature->effects) {
    effects.push_back(node);
    node->thread = thread_id;
  }
  node->signature = std::move(signature);
  node->operands = std::move(operands);
  node->scalars = std::move(scalars);
  derive_bounds(*node);
  return {std::move(node), 0};
}

int64_t Trace::piece_length() const {
  if (ids.size() < (continued ? kNodesInAPiece : kMinNodesToSplit)) return 0;
  // The ends are left out: they hold what comes before and after the loop.
  auto middle = c10::ArrayRef<int32_t>(ids).slice(ids.size() / 4, ids.size() / 2);
  size_t period = period_of(middle);
  if (2 * period <= middle.size()) return at::round_up(kNodesInAPiece, period);
  // XLA's compile time grows faster than a program's length.
  return continued || ids.size() >= kMaxNodes ? kNodesInAnIrregularPiece : 0;
}

bool Trace::is_full() {
  if ((eager || uploaded_bytes > kMaxUploadedBytes) && !ids.empty()) return true;
  if (ids.size() < limit) return false;
  // Ending on a whole piece starts the next trace at the same point of the loop.
  if (limit == kMaxNodes) limit = at::round_up(kMaxNodes, std::max<size_t>(piece_length(), 1));
  return ids.size() >= limit;
}

LateChecks* Trace::late_checks() {
  if (checks_by_thread.empty()) return nullptr;
  auto found = checks_by_thread.find(thread_id);
  return found == checks_by_thread.end() ? nullptr : &found->second;
}

void Trace::add_late_check(Value failed) {
  LateChecks& checks = checks_by_thread[thread_id];
  checks.position = failed.node->position;
  checks.failed = checks.failed ? either(checks.failed, std::move(failed)) : std::move(failed);
}

Phase phase() {
  if (auto fixed = step_trace().phase) return *fixed;
  auto node = torch::autograd::get_current_node();
  if (!node) return Phase::kForward;
  // torch gives this number to `AccumulateGrad` alone, so that it runs as early as it can.
  return node->sequence_nr() == UINT64_MAX ? Phase::kAccumulating : Phase::kDifferentiating;
}

void Trace::clear() {
  continued = ids.size() >= kMaxNodes;
  ids.clear();
  effects.clear();
  checks_by_thread.clear();
  needs_compile = has_replay = has_collective = false;
  uploaded_bytes = 0;
  limit = kMaxNodes;
}

Trace& shared_step() {
  static auto& trace = *new Trace;
  return trace;
}

Trace& step_trace() { return own_step ? *own_step : shared_step(); }

OwnStep::OwnStep(StandIns* stand_ins) {
  trace_.stand_ins = stand_ins;
  trace_.sharded = step_trace().sharded.load();
  outer_ = std::exchange(own_step, &trace_);
}

OwnStep::~OwnStep() { own_step = outer_; }

bool has_own_step() { return own_step; }

bool is_retracing() { return own_step && !own_step->stand_ins; }

void begin_tracing() {
  tracing_stack.push_back(std::make_unique<Trace>());
  tracing_stack.back()->older_cells = Cell::count;
}

void end_tracing() { tracing_stack.pop_back(); }

bool is_tracing() { return !tracing_stack.empty(); }

Trace& current_trace() { return tracing_stack.empty() ? step_trace() : *tracing_stack.back(); }

}  // namespace xlaplugin
