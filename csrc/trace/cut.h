// Turns recorded nodes into graphs: a key, inputs and outputs.
#pragma once

#include <vector>

#include "trace/trace.h"

namespace xlaplugin {

// A cell that a graph overwrites, and the old value that it gets back if the graph cannot run.
struct Overwrite {
  std::shared_ptr<Cell*> cell;
  int32_t output;
  int32_t input;                  // The old value as an input, or -1 if the graph does not read it.
  c10::intrusive_ptr<Data> data;  // The old value, only if `input` is -1.
  std::shared_ptr<const Layout> layout;
  bool is_new_gradient = false;  // It held nothing, and gets zeros.
};

struct Graph {
  // The whole structure, so equal keys mean equal programs; `_lowering/ir/recorded.py` decodes
  // it. Values are numbered from 0 in the order of their nodes, and input i is written ~i.
  //   the number of nodes, then for each: signature id, operands
  //   the number of outputs, then their values
  //   the number of donated inputs, then their indices; the nth gives its buffer to output n
  std::vector<int32_t> key;
  std::vector<std::shared_ptr<const Signature>> signatures;  // One a node.
  std::vector<int32_t> sites;                                // One a node.
  std::vector<int32_t> threads;                              // One for each node with effects.
  std::vector<int64_t> scalars;
  std::vector<c10::intrusive_ptr<Data>> inputs;
  std::vector<c10::intrusive_ptr<Data>> outputs;  // They have no buffer until the graph is run.
  std::vector<Overwrite> overwrites;
  std::vector<int32_t> piece_starts;  // Where a long trace should be split: see aten/pieces.h.
  bool needs_compile = false;
  bool has_replay = false;
  std::shared_ptr<Outcome> outcome = std::make_shared<Outcome>();
};

// The nodes that `roots` or a check depend on, in recording order. Needs the trace lock.
std::vector<Node*> needed_nodes(const Trace& trace, const std::vector<Value>& roots);

// Calls `Cell::protect` on each. Needs the trace lock.
void protect(std::vector<Cell*> cells);

// Adds a list to the key, after its length.
void append_list(Graph& graph, const std::vector<int32_t>& list);

// Cuts all that is pending, if anything is. The cells hold the graph's outputs from then on, so the
// caller must run it. With `may_split`, a long trace that repeats itself gets `piece_starts` at
// which it falls into short graphs with equal keys. Needs the trace lock.
std::optional<Graph> cut_step(bool may_split);

// The graph that computes `results`. Unlike `cut_step`, it changes no cell. Needs the trace lock.
Graph cut_traced(const Trace& trace, const std::vector<Value>& results);

}  // namespace xlaplugin
