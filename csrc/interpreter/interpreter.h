// Runs a recorded graph node by node, on ATen's CPU kernels, while it has no program.
#pragma once

#include <ATen/core/Tensor.h>

#include "trace/cut.h"

namespace xlaplugin {

// Gives the outputs of `graph`, whose inputs must be in the host's memory. If a node fails, as a
// check does, it gives none and has changed nothing: a program then says what that spoils. It
// throws only if it fails after writing to inputs that no cell holds. Needs no lock, and no GIL.
// A node that has no kernel gets a program of its own if it `may_compile`, and otherwise fails.
std::optional<std::vector<at::Tensor>> interpret(const Graph& graph, bool may_compile = true);

}  // namespace xlaplugin
