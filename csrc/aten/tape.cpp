#include "aten/tape.h"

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

// A call is rare if this many notable segments have gone by without it.
constexpr int64_t kRecentTicks = 24;

// All guarded by the trace lock.
auto& tape = *new std::shared_ptr<Tape>(std::make_shared<Tape>());
Stretch stretch;
int64_t tick = 0;
uint64_t last_serial = 0;

void end_stretch() {
  auto end = static_cast<int32_t>(tape->calls.size());
  if (stretch.work_ns && is_notable(stretch)) tape->stretches.push_back(stretch);
  stretch = {.begin = end, .end = end};
}

void extend(Stretch& part, const Entry& entry, int64_t work_ns) {
  part.hash = (std::rotl(part.hash, 7) ^ entry.hash) * 0x9e3779b97f4a7c15ull;
  part.end = static_cast<int32_t>(tape->calls.size());
  part.work_ns += work_ns;
  ++part.calls;
}

void note(Entry& entry, int64_t work_ns) {
  if (uint64_t segment = step_trace().segment; std::exchange(entry.segment, segment) != segment) {
    entry.is_rare = tick - std::exchange(entry.tick, tick) > kRecentTicks;
  }
  extend(tape->all, entry, work_ns);
  if (!entry.is_rare || !work_ns) return extend(stretch, entry, work_ns);
  if (tape->first_rare < 0) tape->first_rare = static_cast<int32_t>(tape->calls.size()) - 1;
  end_stretch();
}

// Cells without data, which stand for those of a tape.
class Ghosts {
 public:
  explicit Ghosts(const std::vector<TapedCell>& cells) : cells_(cells), storages_(cells.size()) {}

  c10::Storage& operator[](int32_t index) {
    c10::Storage& storage = storages_[index];
    if (storage) return storage;
    const TapedCell& taped = cells_[index];
    storage = allocate({c10::kByte, {static_cast<int64_t>(taped.nbytes)}, {1}}).storage();
    if (taped.serial) {
      auto& data = data_[taped.serial];
      if (!data) data = c10::make_intrusive<Data>(taped.layout.dtype, taped.layout.sizes);
      std::lock_guard lock(trace_mutex());
      set_bounds({data, 0}, Bounds::between(0, 0));  // Its real values were known, and good.
      cell_of(storage).write(whole(taped.layout), {data, 0});
      cell_of(storage).is_gradient = taped.is_gradient;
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
  const std::vector<TapedCell>& cells_;
  std::vector<c10::Storage> storages_;
  std::unordered_map<uint64_t, c10::intrusive_ptr<Data>> data_;
};

// The results of a call that cannot be recorded are inputs of what follows.
void skip(const Tape::Call& call, c10::ArrayRef<at::Tensor> operands, Ghosts& ghosts) {
  std::vector<at::Tensor> changed;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (call.entry->description->is_written[i]) changed.push_back(operands[i]);
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (call.results[i] < 0) continue;
    // Its size may depend on values, and then the entry has that of another call.
    const c10::Storage& storage = ghosts[call.results[i]];
    Layout layout = (*call.entry->results)[i].value_or(Layout{});
    if (!covers(whole(layout), storage.nbytes())) layout = flat(layout.dtype, storage.nbytes());
    changed.push_back(tensor_over(storage, whole(layout)));
  }
  std::lock_guard lock(trace_mutex());
  for (const at::Tensor& tensor : changed) {
    write(tensor, {c10::make_intrusive<Data>(tensor.scalar_type(), tensor.sizes()), 0});
  }
}

void play(const Tape::Call& call, bool is_recordable, Ghosts& ghosts) {
  const Description& description = *call.entry->description;
  std::vector<at::Tensor> operands;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    auto [cell, conj, neg, offset] = call.operands[i];
    const Layout& layout = description.operands[i];
    operands.push_back(
        tensor_over(ghosts[cell], {layout.dtype, layout.sizes, layout.strides, offset, conj, neg}));
  }
  if (!is_recordable) return skip(call, operands, ghosts);
  size_t first = step_trace().ids.size();
  Stack stack = description.arguments(operands, call.scalars, xla_device());
  description.op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, stack);
  auto results = fresh_results(description.op.schema(), stack);
  for (size_t i = 0; i < results.size() && i < call.results.size(); ++i) {
    if (call.results[i] < 0 || !results[i].defined()) continue;
    ghosts.set(call.results[i], results[i].storage());
    Node* node = cell_of(results[i]).value.node.get();
    if (node && node->position >= static_cast<int64_t>(first)) node->site = call.site;
  }
}

}  // namespace

Tape& current_tape() { return *tape; }

int32_t taped_index(Cell& cell) {
  Trace& trace = step_trace();
  if (cell.segment == trace.segment) return cell.taped_index;
  Data* data = cell.value.data();
  if (data && !data->serial) data->serial = ++last_serial;
  trace.taped.push_back(
      {cell.nbytes, data ? data->serial : 0, data ? cell.layout : Layout{}, cell.is_gradient});
  keep_on_tape(cell, static_cast<int32_t>(trace.taped.size()) - 1);
  return cell.taped_index;
}

void keep_on_tape(Cell& cell, int32_t index) {
  cell.segment = step_trace().segment;
  cell.taped_index = index;
  step_trace().taped[index].is_current = true;
}

void tape_recorded(Entry& entry) {
  ++tape->recorded;
  tape->needs_compile |= step_trace().needs_compile;
  note(entry, 0);
}

void tape_run(Tape::Call call) {
  tape->calls.push_back(std::move(call));
  note(*tape->calls.back().entry, tape->calls.back().entry->work_ns);
}

bool is_tape_full() { return tape->calls.size() >= kMaxCalls; }

bool is_notable(const Stretch& part) {
  return part.calls >= kNotableCalls || (part.calls > 1 && part.work_ns >= kNotableNs);
}

std::shared_ptr<Tape> end_segment(bool wanted) {
  static Metric& time = metric("ExecuteTime");
  static auto &runs = counter("ExecuteComputation"), &interpreted = counter("InterpretedRun");
  Trace& trace = step_trace();
  end_stretch();
  stretch = {};
  tick += is_notable(tape->all);
  ++trace.segment;
  if (trace.ids.empty()) trace.uploaded_bytes = 0;
  bool has_run = tape->all.work_ns > 0;
  if (has_run) {
    sample(time, tape->spent_ns - tape->waited_ns);
    ++runs;
    ++interpreted;
  }
  if (has_run && (wanted || is_notable(tape->all))) {
    tape->cells.swap(trace.taped);
    trace.taped.reserve(tape->cells.size());
    auto next = std::make_shared<Tape>();
    next->calls.reserve(tape->calls.size());
    return std::exchange(tape, std::move(next));
  }
  // A loop of small reads comes here at every turn, so the vectors keep their memory.
  trace.taped.clear();
  tape->calls.clear();
  auto calls = std::move(tape->calls);
  *tape = {};
  tape->calls = std::move(calls);
  return nullptr;
}

void Tape::heat(int32_t begin, int32_t end) const {
  std::unordered_set<Entry*> entries;
  for (const Call& call : c10::ArrayRef(calls).slice(begin, end - begin)) {
    if (call.entry) entries.insert(call.entry.get());
  }
  std::erase_if(entries, [](Entry* entry) { return !prepare_to_record(*entry); });
  std::lock_guard lock(trace_mutex());
  for (Entry* entry : entries) entry->is_hot = true;
}

std::optional<Graph> Tape::rehearse(
    const std::vector<std::pair<int32_t, at::Tensor>>& wanted) const {
  std::unordered_map<Entry*, bool> recordable;
  for (const Call& call : calls) {
    if (!call.entry || recordable.contains(call.entry.get())) continue;
    bool can = recordable[call.entry.get()] = prepare_to_record(*call.entry);
    // Such a call would cut the segment, whose parts are found later.
    if (!can && wanted.empty()) return std::nullopt;
  }
  OnHost below_modes;
  OwnStep rehearsal;
  Ghosts ghosts(cells);
  auto layout = shared.begin();
  for (const Call& call : calls) {
    step_trace().phase = call.phase;
    if (call.entry) {
      play(call, recordable[call.entry.get()], ghosts);
      continue;
    }
    Cell &to = cell_of(ghosts[call.operands[0].cell]),
         &from = cell_of(ghosts[call.operands[1].cell]);
    std::lock_guard lock(trace_mutex());
    to.write(whole(layout[0]), from.read(whole(layout[1])));
    layout += 2;
  }
  if (wanted.empty()) {
    ghosts.drop_those_that_died();
    std::lock_guard lock(trace_mutex());
    std::vector<Graph> graphs = cut_step(/*may_split=*/false);
    return graphs.empty() ? std::nullopt : std::optional(std::move(graphs[0]));
  }
  std::vector<Value> values;
  for (const auto& [cell, like] : wanted) {
    at::Tensor ghost = tensor_over(ghosts[cell], geometry_of(like));
    std::lock_guard lock(trace_mutex());
    values.push_back(read(ghost));
  }
  std::lock_guard lock(trace_mutex());
  return cut_capture(step_trace(), values);
}

}  // namespace xlaplugin
