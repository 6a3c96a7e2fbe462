// Runs a recorded graph node by node, on ATen's CPU kernels, while it has no program.
#pragma once

#include <ATen/core/Tensor.h>

#include "trace/cut.h"

namespace xlaplugin {

// Returns the outputs of `graph`, whose inputs must be in the host's memory. If a node fails, as a
// check can, it returns nullopt and has changed nothing: a program then finds which outputs are
// poisoned. It throws only if it fails after writing to inputs that no cell holds. Needs no lock,
// and no GIL. A node with no kernel gets a program of its own if `may_compile`, or else fails.
std::optional<std::vector<at::Tensor>> interpret(const Graph& graph, bool may_compile = true);

}  // namespace xlaplugin
