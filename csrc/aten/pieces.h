// Splits a graph into consecutive graphs, and reads the nodes out of a graph's key.
#pragma once

#include "trace/cut.h"

namespace xlaplugin {

struct Instruction {
  const std::shared_ptr<const Signature>& signature;
  c10::ArrayRef<int32_t> operands;
  c10::ArrayRef<int64_t> scalars;
};

// A graph's key, in parts. It borrows from the graph.
struct Decoded {
  explicit Decoded(const Graph& graph);

  std::vector<Instruction> nodes;
  c10::ArrayRef<int32_t> outputs, donated;
  size_t values = 0;
};

// The layouts in an access: that of the view, then that of the storage if it has one.
std::pair<Layout, Layout> layouts_of(const Signature& access);

// `starts` has the first node of each graph after the first, in order. The results take over the
// outputs of `graph`, and must run in order. Needs the GIL, which guards the outputs' origins.
std::vector<Graph> split(const Graph& graph, c10::ArrayRef<int32_t> starts);

}  // namespace xlaplugin
