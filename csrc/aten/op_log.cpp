#include "aten/op_log.h"

#include <unordered_set>

#include "aten/on_host.h"
#include "aten/statistics.h"
#include "aten/tensors.h"

namespace xlaplugin {
namespace {

constexpr size_t kMaxCalls = 1 << 14;

// A run through PJRT costs the host as much as this many small calls, or this much time in kernels.
constexpr int32_t kNotableCalls = 48;
constexpr int64_t kNotableNs = 500'000;

// What it costs to start a program among eager calls, and to pass values between the two.
constexpr int64_t kHandoverNs = 1'000'000;

// A call is rare if this many notable segments have gone by without it.
constexpr int64_t kRecentTicks = 24;

// All guarded by the trace lock.
auto& op_log = *new std::shared_ptr<OpLog>(std::make_shared<OpLog>());
HotTrace hot_trace;
int64_t tick = 0;
uint64_t last_serial = 0;

// Whether these calls have enough work in them to be worth a program.
bool is_notable(const HotTrace& part) {
  return part.calls >= kNotableCalls || (part.calls > 1 && part.work_ns >= kNotableNs);
}

void end_hot_trace() {
  auto end = static_cast<int32_t>(op_log->calls.size());
  if (hot_trace.work_ns && is_notable(hot_trace)) op_log->hot_traces.push_back(hot_trace);
  hot_trace = {.begin = end, .end = end};
}

void extend(HotTrace& part, const Entry& entry, int64_t work_ns) {
  part.hash = (std::rotl(part.hash, 7) ^ entry.hash) * 0x9e3779b97f4a7c15ull;
  part.end = static_cast<int32_t>(op_log->calls.size());
  part.work_ns += work_ns;
  part.saved_ns += work_ns ? entry.saved_ns : 0;
  ++part.calls;
}

void note(Entry& entry, int64_t work_ns) {
  if (uint64_t segment = step_trace().segment; std::exchange(entry.segment, segment) != segment) {
    entry.is_rare = tick - std::exchange(entry.tick, tick) > kRecentTicks;
  }
  extend(op_log->all, entry, work_ns);
  if (!entry.is_rare || !work_ns) return extend(hot_trace, entry, work_ns);
  if (op_log->first_rare < 0) op_log->first_rare = static_cast<int32_t>(op_log->calls.size()) - 1;
  end_hot_trace();
}

std::unordered_set<Entry*> entries_of(c10::ArrayRef<OpLog::Call> calls, const HotTrace& part) {
  std::unordered_set<Entry*> entries;
  for (const OpLog::Call& call : calls.slice(part.begin, part.end - part.begin)) {
    if (call.entry) entries.insert(call.entry.get());
  }
  return entries;
}

// Cells without data, which stand for an OpLog's cells during a retrace.
class EmptyCells {
 public:
  explicit EmptyCells(const std::vector<LoggedCell>& cells)
      : cells_(cells), storages_(cells.size()) {}

  c10::Storage& operator[](int32_t index) {
    c10::Storage& storage = storages_[index];
    if (storage) return storage;
    const LoggedCell& logged = cells_[index];
    storage = allocate({c10::kByte, {static_cast<int64_t>(logged.nbytes)}, {1}}).storage();
    if (logged.serial) {
      auto& data = data_[logged.serial];
      if (!data) data = c10::make_intrusive<Data>(logged.layout.dtype, logged.layout.sizes);
      std::lock_guard lock(trace_mutex());
      set_bounds({data, 0}, Bounds::between(0, 0));  // Its real values were known, and good.
      cell_of(storage).write(whole(logged.layout), {data, 0});
      cell_of(storage).is_gradient = logged.is_gradient;
    }
    return storage;
  }

  void set(int32_t index, const c10::Storage& storage) { storages_[index] = storage; }

  void drop_those_that_died() {
    for (size_t i = 0; i < cells_.size(); ++i) {
      if (!cells_[i].is_current) storages_[i] = {};
    }
  }

 private:
  const std::vector<LoggedCell>& cells_;
  std::vector<c10::Storage> storages_;
  std::unordered_map<uint64_t, c10::intrusive_ptr<Data>> data_;
};

// The results of a call that cannot be recorded are inputs of what follows.
void skip(const OpLog::Call& call, c10::ArrayRef<at::Tensor> operands, EmptyCells& empty_cells) {
  std::vector<at::Tensor> changed;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (call.entry->description->is_written[i]) changed.push_back(operands[i]);
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (call.results[i] < 0) continue;
    const c10::Storage& storage = empty_cells[call.results[i]];
    Layout layout =
        call.layouts.empty() ? (*call.entry->results)[i].value_or(Layout{}) : call.layouts[i];
    changed.push_back(tensor_over(storage, whole(layout)));
  }
  std::lock_guard lock(trace_mutex());
  for (const at::Tensor& tensor : changed) {
    write(tensor, {c10::make_intrusive<Data>(tensor.scalar_type(), tensor.sizes()), 0});
  }
}

void play(const OpLog::Call& call, bool is_recordable, EmptyCells& empty_cells) {
  const Description& description = *call.entry->description;
  std::vector<at::Tensor> operands;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    auto [cell, conj, neg, offset] = call.operands[i];
    const Layout& layout = description.operands[i];
    operands.push_back(tensor_over(
        empty_cells[cell], {layout.dtype, layout.sizes, layout.strides, offset, conj, neg}));
  }
  if (!is_recordable) return skip(call, operands, empty_cells);
  size_t first = step_trace().ids.size();
  Stack stack = description.arguments(operands, call.scalars, xla_device());
  description.op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, stack);
  auto results = fresh_results(description.op.schema(), stack);
  for (size_t i = 0; i < results.size() && i < call.results.size(); ++i) {
    if (call.results[i] < 0 || !results[i].defined()) continue;
    empty_cells.set(call.results[i], results[i].storage());
    Node* node = cell_of(results[i]).value.node.get();
    if (node && node->position >= static_cast<int64_t>(first)) node->site = call.site;
  }
}

}  // namespace

OpLog& current_log() { return *op_log; }

int32_t logged_index(Cell& cell) {
  Trace& trace = step_trace();
  if (cell.segment == trace.segment) return cell.logged_index;
  Data* data = cell.value.data();
  if (data && !data->serial) data->serial = ++last_serial;
  trace.logged.push_back(
      {cell.nbytes, data ? data->serial : 0, data ? cell.layout : Layout{}, cell.is_gradient});
  keep_in_log(cell, static_cast<int32_t>(trace.logged.size()) - 1);
  return cell.logged_index;
}

void keep_in_log(Cell& cell, int32_t index) {
  cell.segment = step_trace().segment;
  cell.logged_index = index;
  step_trace().logged[index].is_current = true;
}

void log_recorded(Entry& entry) {
  ++op_log->recorded;
  op_log->needs_compile |= step_trace().needs_compile;
  note(entry, 0);
}

void log_dispatched(OpLog::Call call) {
  op_log->calls.push_back(std::move(call));
  note(*op_log->calls.back().entry, op_log->calls.back().entry->work_ns);
}

bool is_log_full() { return op_log->calls.size() >= kMaxCalls; }

std::shared_ptr<OpLog> end_segment(bool wanted) {
  static Metric& time = metric("ExecuteTime");
  static auto &runs = counter("ExecuteComputation"), &interpreted = counter("InterpretedRun");
  Trace& trace = step_trace();
  end_hot_trace();
  hot_trace = {};
  tick += is_notable(op_log->all);
  ++trace.segment;
  if (trace.ids.empty()) trace.uploaded_bytes = 0;
  bool has_run = op_log->all.work_ns > 0;
  if (has_run) {
    sample(time, op_log->spent_ns - op_log->waited_ns);
    ++runs;
    ++interpreted;
  }
  if (has_run && (wanted || is_notable(op_log->all))) {
    op_log->cells.swap(trace.logged);
    trace.logged.reserve(op_log->cells.size());
    auto next = std::make_shared<OpLog>();
    next->calls.reserve(op_log->calls.size());
    return std::exchange(op_log, std::move(next));
  }
  // A loop of small reads comes here in every iteration, so the vectors keep their memory.
  trace.logged.clear();
  op_log->calls.clear();
  auto calls = std::move(op_log->calls);
  *op_log = {};
  op_log->calls = std::move(calls);
  return nullptr;
}

bool OpLog::gains_by(const HotTrace& part) const {
  std::unordered_set<Entry*> entries = entries_of(calls, part);
  int64_t gain = 0;
  bool follows = false, is_whole = true;
  for (const Call& call : calls) {
    if (!call.entry) continue;
    bool is_recorded = entries.contains(call.entry.get());
    gain += is_recorded ? call.entry->saved_ns - (follows ? 0 : kHandoverNs) : 0;
    is_whole &= follows = is_recorded;
  }
  return is_whole || gain > 0;
}

void OpLog::promote(const HotTrace& part) const {
  std::unordered_set<Entry*> entries = entries_of(calls, part);
  std::erase_if(entries, [](Entry* entry) { return !prepare_to_record(*entry); });
  std::lock_guard lock(trace_mutex());
  for (Entry* entry : entries) entry->is_hot = true;
}

std::optional<Graph> OpLog::retrace(const std::vector<std::pair<int32_t, at::Tensor>>& wanted,
                                    bool skips) const {
  std::unordered_map<Entry*, bool> recordable;
  for (const Call& call : calls) {
    if (!call.entry || recordable.contains(call.entry.get())) continue;
    bool can = recordable[call.entry.get()] = prepare_to_record(*call.entry);
    // Such a call would cut the segment, whose parts are found later.
    if (!can && !skips) return std::nullopt;
  }
  OnHost below_modes;
  OwnStep retracing;
  EmptyCells empty_cells(cells);
  auto layout = shared.begin();
  for (const Call& call : calls) {
    step_trace().phase = call.phase;
    if (call.entry) {
      play(call, recordable[call.entry.get()], empty_cells);
      continue;
    }
    Cell &to = cell_of(empty_cells[call.operands[0].cell]),
         &from = cell_of(empty_cells[call.operands[1].cell]);
    std::lock_guard lock(trace_mutex());
    to.write(whole(layout[0]), from.read(whole(layout[1])));
    layout += 2;
  }
  if (wanted.empty()) {
    empty_cells.drop_those_that_died();
    std::lock_guard lock(trace_mutex());
    return cut_step(/*may_split=*/false);
  }
  std::vector<Value> values;
  for (const auto& [cell, like] : wanted) {
    at::Tensor view = tensor_over(empty_cells[cell], geometry_of(like));
    std::lock_guard lock(trace_mutex());
    values.push_back(read(view));
  }
  std::lock_guard lock(trace_mutex());
  return cut_traced(step_trace(), values);
}

}  // namespace xlaplugin
