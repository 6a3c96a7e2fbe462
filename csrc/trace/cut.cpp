#include "trace/cut.h"

#include <algorithm>

namespace xlaplugin {
namespace {

uint64_t last_walk = 0;

// Collects the nodes that some values depend on, and builds their graph.
class Cutter {
 public:
  Cutter(const Trace& trace, const std::vector<Value>& roots) : nodes_(needed_nodes(trace, roots)) {
    int32_t values = 0;
    for (Node* node : nodes_) {
      node->number = values;
      values += node->signature->results;
    }
    exports_.resize(values);
  }

  const std::vector<Node*>& nodes() const { return nodes_; }

  static int32_t number(const Value& value) { return value.node->number + value.index; }

  // The data that stands for a value outside its graph. Null until someone asks for it.
  c10::intrusive_ptr<Data>& exported(int32_t number) { return exports_[number]; }

  Graph open() {
    Graph graph;
    walk_ = ++last_walk;
    graph.key.push_back(static_cast<int32_t>(nodes_.size()));
    for (Node* node : nodes_) {
      graph.key.push_back(node->signature->id);
      graph.signatures.push_back(node->signature);
      graph.sites.push_back(node->site);
      if (node->signature->effects) graph.threads.push_back(node->thread);
      graph.scalars.insert(graph.scalars.end(), node->scalars.begin(), node->scalars.end());
      for (const Value& operand : node->operands) graph.key.push_back(refer(graph, operand));
    }
    return graph;
  }

  int32_t refer(Graph& graph, const Value& value) {
    Data* data = value.data();
    if (!data) return number(value);
    if (std::exchange(data->walk, walk_) != walk_) {
      data->number = static_cast<int32_t>(graph.inputs.size());
      graph.inputs.push_back(c10::intrusive_ptr<Data>::reclaim_copy(data));
    }
    return ~data->number;
  }

  // Ends the open graph. Its outputs are the exported values.
  void close(Graph& graph, const std::vector<Cell*>& overwritten) {
    std::vector<int32_t> outputs, donated;
    auto add_output = [&](int32_t value) {
      Data& data = *exports_[value];
      data.outcome = graph.outcome;
      data.output = static_cast<int32_t>(outputs.size());
      graph.outputs.push_back(exports_[value]);
      outputs.push_back(value);
    };

    std::vector<std::pair<int32_t, int32_t>> offers;
    for (const Cell* cell : overwritten) {
      Data* old = cell->replaced.data();
      if (old && old->holders == 0 && old->walk == walk_ && old->dtype == cell->layout.dtype &&
          old->sizes == cell->layout.sizes) {
        offers.emplace_back(old->number, number(cell->value));
      }
    }
    std::sort(offers.begin(), offers.end());
    for (auto [input, value] : offers) {
      if (exports_[value]->outcome || (!donated.empty() && donated.back() == input)) continue;
      donated.push_back(input);
      add_output(value);
    }
    for (int32_t value = 0; value < std::ssize(exports_); ++value) {
      if (exports_[value] && !exports_[value]->outcome) add_output(value);
    }
    append_list(graph, outputs);
    append_list(graph, donated);
  }

  // Notes what a rollback of the graph has to restore. Call it after `close`.
  void note_overwrites(Graph& graph, const std::vector<Cell*>& cells) {
    for (Cell* cell : cells) {
      const Data& next = *exports_[number(cell->value)];
      Data* old = cell->replaced.data();
      if (!old && !cell->is_gradient) continue;
      if (!cell->handle) cell->handle = std::make_shared<Cell*>(cell);
      bool is_read = old && old->walk == walk_;
      graph.overwrites.push_back({cell->handle, next.output, is_read ? old->number : -1,
                                  c10::intrusive_ptr<Data>::reclaim_copy(is_read ? nullptr : old),
                                  cell->replaced_layout, !old});
    }
  }

 private:
  std::vector<Node*> nodes_;
  std::vector<c10::intrusive_ptr<Data>> exports_;
  uint64_t walk_ = 0;
};

}  // namespace

std::vector<Node*> needed_nodes(const Trace& trace, const std::vector<Value>& roots) {
  std::vector<Node*> nodes;
  uint64_t walk = ++last_walk;
  auto visit = [&](Node* node) {
    if (node->signature && std::exchange(node->walk, walk) != walk) nodes.push_back(node);
  };
  for (const Value& root : roots) visit(root.node.get());
  for (const auto& effect : trace.effects) visit(effect.get());
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (const Value& operand : nodes[next]->operands) visit(operand.node.get());
  }
  std::ranges::sort(nodes, {}, &Node::position);
  return nodes;
}

void protect(std::vector<Cell*> cells) {
  std::erase_if(cells, [](const Cell* cell) { return !cell->earlier; });
  // The cells' order depends on when other tensors died, and must stay out of the key.
  std::ranges::stable_sort(cells, {}, [](const Cell* cell) {
    return std::pair(cell->value.node->position, cell->value.index);
  });
  std::ranges::for_each(cells, &Cell::protect);
}

void append_list(Graph& graph, const std::vector<int32_t>& list) {
  graph.key.push_back(static_cast<int32_t>(list.size()));
  graph.key.insert(graph.key.end(), list.begin(), list.end());
}

std::optional<Graph> cut_step(bool may_split) {
  Trace& trace = step_trace();
  const std::vector<Cell*> cells = trace.cells;
  int64_t length = may_split ? trace.piece_length() : 0;
  protect(cells);
  std::vector<Value> roots;
  roots.reserve(cells.size());
  for (const Cell* cell : cells) roots.push_back(cell->value);

  Cutter cutter(trace, roots);
  for (const Cell* cell : cells) {
    auto& data = cutter.exported(Cutter::number(cell->value));
    if (!data) data = c10::make_intrusive<Data>(cell->layout.dtype, cell->layout.sizes);
    if (cell->value.node->bounds) set_bounds({data, 0}, bounds_of(cell->value));
    data->placement = std::max(data->placement, cell->placement);
  }

  std::optional<Graph> graph;
  if (const std::vector<Node*>& nodes = cutter.nodes(); !nodes.empty()) {
    graph = cutter.open();
    graph->needs_compile = trace.needs_compile;
    graph->has_replay = trace.has_replay;
    for (int32_t i = 1; length && i < std::ssize(nodes); ++i) {
      if (nodes[i]->position / length != nodes[i - 1]->position / length) {
        graph->piece_starts.push_back(i);
      }
    }
    // A piece that donates would not share the program of the others.
    cutter.close(*graph, length ? std::vector<Cell*>{} : cells);
    cutter.note_overwrites(*graph, cells);
  }

  for (Cell* cell : cells) cell->set({cutter.exported(Cutter::number(cell->value)), 0});
  trace.clear();
  return graph;
}

Graph cut_traced(const Trace& trace, const std::vector<Value>& results) {
  Cutter cutter(trace, results);
  Graph graph = cutter.open();
  std::vector<int32_t> outputs;
  for (const Value& result : results) outputs.push_back(cutter.refer(graph, result));
  append_list(graph, outputs);
  append_list(graph, {});
  return graph;
}

}  // namespace xlaplugin
