#include "aten/replay.h"

#include <ATen/EmptyTensor.h>

#include "aten/on_host.h"
#include "aten/tensors.h"

namespace xlaplugin {
namespace {

struct Capture {
  Capture() : step(stand_ins.get()) { is_capturing_graph = true; }

  ~Capture() {
    stand_ins.reset();  // Its cells are listed in the step.
    is_capturing_graph = false;
  }

  std::unique_ptr<StandIns> stand_ins = std::make_unique<StandIns>();
  OwnStep step;
  std::vector<Replay::Pinned> pinned;
  std::vector<Replay::Generator> generators;
  std::vector<Replay::Draw> draws;
};

// A plain pointer, since the end of a thread is too late to drop cells.
thread_local Capture* capture = nullptr;

size_t index_of(const at::Generator& source) {
  auto& all = capture->generators;
  auto found = std::ranges::find(all, source, &Replay::Generator::source);
  if (found == all.end()) found = all.insert(found, {source, source.get_offset()});
  return found - all.begin();
}

}  // namespace

void note_draw(const std::optional<at::Generator>& given) {
  const at::Generator& source = given && given->defined() ? *given : default_generator();
  if (source.device().type() != kXla) return;  // The draw raises.
  size_t index = index_of(source);
  capture->draws.push_back({index, source.get_offset() - capture->generators[index].start, -1});
}

void note_random_node(const Node& node) { capture->draws.back().position = node.position; }

void note_pinned(c10::intrusive_ptr<Data> data, const at::Tensor& source) {
  capture->pinned.push_back({std::move(data), source.detach()});
}

void Replay::begin() {
  TORCH_CHECK(!capture, "This thread is already capturing a graph.");
  capture = new Capture;
  index_of(default_generator());
}

std::unique_ptr<Replay> Replay::end() {
  TORCH_CHECK(capture, "This thread is not capturing a graph.");
  std::unique_ptr<Capture> ended(std::exchange(capture, nullptr));
  std::unique_ptr<Replay> replay(new Replay);
  for (Generator& generator : ended->generators) {
    generator.advance = generator.source.get_offset() - generator.start;
    generator.source.set_offset(generator.start);
  }
  replay->generators_ = std::move(ended->generators);

  auto& pairs = ended->stand_ins->pairs;
  std::vector<c10::Storage> alive;
  for (const StandIns::Pair& pair : pairs) alive.emplace_back(pair.storage.lock());

  std::lock_guard lock(trace_mutex());
  std::vector<Cell*> lasting;
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (alive[i]) lasting.push_back(pairs[i].cell.get());
  }
  protect(std::move(lasting));
  replay->reads_.resize(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    Cell& cell = *pairs[i].cell;
    if (!alive[i] || cell.value.node == pairs[i].start.node) continue;
    replay->writes_.push_back({alive[i], cell.nbytes, cell.layout, cell.value, cell.placement});
  }
  auto use = [&](const Value& value) {
    Data* data = value.data();
    if (!data) return;
    if (int32_t i = data->placeholder; i >= 0) {
      replay->reads_[i] = {pairs[i].earlier, pairs[i].cell->nbytes, pairs[i].layout, {}};
      return;
    }
    ++data->holders;  // So it is never donated.
    replay->constants_.push_back(c10::intrusive_ptr<Data>::reclaim_copy(data));
  };
  std::vector<Value> roots = replay->roots();
  std::ranges::for_each(roots, use);
  auto draw = ended->draws.begin();
  for (Node* node : needed_nodes(step_trace(), roots)) {
    std::ranges::for_each(node->operands, use);
    auto index = static_cast<int64_t>(replay->nodes_.size());
    for (; draw != ended->draws.end() && draw->position <= node->position; ++draw) {
      if (draw->position != node->position) continue;
      replay->draws_.push_back({draw->generator, draw->offset, index});
    }
    node->position = index;
    replay->nodes_.push_back(c10::intrusive_ptr<Node>::reclaim_copy(node));
  }
  replay->pinned_ = std::move(ended->pinned);
  replay->needs_compile_ = step_trace().needs_compile;
  return replay;
}

Replay::~Replay() {
  std::lock_guard lock(trace_mutex());
  for (const auto& data : constants_) --data->holders;
}

std::vector<Value> Replay::roots() const {
  std::vector<Value> values;
  for (const Access& write : writes_) values.push_back(write.value);
  return values;
}

std::vector<uint64_t> Replay::draw_seeds() const {
  std::vector<Generator> now = generators_;
  for (Generator& generator : now) generator.start = generator.source.get_offset();
  std::vector<uint64_t> seeds;
  for (const Draw& draw : draws_) {
    Generator& generator = now[draw.generator];
    generator.source.set_offset(generator.start + draw.offset);
    seeds.push_back(draw_seed(generator.source));
  }
  for (Generator& generator : now) {
    if (generator.advance) generator.source.set_offset(generator.start + generator.advance);
  }
  return seeds;
}

bool Replay::play() const {
  TORCH_CHECK(!capture, "A graph cannot be replayed while another is being captured.");
  for (const auto* accesses : {&reads_, &writes_}) {
    for (const Access& access : *accesses) {
      TORCH_CHECK(!access.storage || cell_of(access.storage).nbytes == access.nbytes,
                  "A tensor of this graph has been resized since the capture. Capture it again.");
    }
  }
  std::unordered_map<const Data*, Value> uploads;
  for (const auto& [data, source] : pinned_) {
    OnHost on_host;
    at::Tensor snapshot = at::detail::empty_cpu(data->sizes, data->dtype);
    snapshot.copy_(source);
    uploads[data.get()] = {data_of(std::move(snapshot)), 0};
  }

  std::lock_guard lock(trace_mutex());
  Trace& trace = step_trace();
  // A replay's writes could not be undone if an earlier late check failed.
  if (trace.late_checks()) return false;
  std::vector<uint64_t> seeds = draw_seeds();
  std::vector<Value> starts(reads_.size());
  for (size_t i = 0; i < reads_.size(); ++i) {
    if (reads_[i].storage) starts[i] = cell_of(reads_[i].storage).read(whole(reads_[i].layout));
  }
  std::vector<c10::intrusive_ptr<Node>> made;
  made.reserve(nodes_.size());
  auto present = [&](const Value& value) -> Value {
    const Data* data = value.data();
    if (!data) return {made[value.node->position], value.index};
    if (data->placeholder >= 0) return starts[data->placeholder];
    auto upload = uploads.find(data);
    return upload == uploads.end() ? value : upload->second;
  };
  size_t drawn = 0;
  for (const auto& node : nodes_) {
    Values operands;
    for (const Value& operand : node->operands) operands.push_back(present(operand));
    made.push_back(trace.add(node->signature, std::move(operands), node->scalars).node);
    made.back()->site = node->site;
    if (drawn < draws_.size() && draws_[drawn].position == node->position) {
      made.back()->scalars.back() = static_cast<int64_t>(seeds[drawn++]);
    }
  }
  for (const Access& write : writes_) {
    Cell& cell = cell_of(write.storage);
    cell.lay_out(whole(write.layout));
    cell.placement = std::max(cell.placement, write.placement);
    cell.set(present(write.value));
  }
  trace.needs_compile |= needs_compile_;
  trace.has_replay = true;
  return true;
}

Graph Replay::graph() const {
  std::lock_guard lock(trace_mutex());
  Trace all;
  all.effects = nodes_;
  return cut_traced(all, roots());
}

}  // namespace xlaplugin
