// XLA:CPU allocates its temporaries and outputs anew for each run. malloc maps a large block
// afresh, so the run faults on every page, or else keeps a copy in the arena of each thread that
// has asked. jaxlib takes no allocator, so its own imports of `posix_memalign` and `free` are
// pointed here, where such blocks are kept between runs. The rest of the process is unaffected, and
// every block still comes from malloc. docs/kernels.md lists the supported alternatives, and what
// they cost.
#pragma once

#include <cstddef>
#include <vector>

namespace xlaplugin {

// From now on, when jaxlib asks for exactly one of these sizes, it gets a block that is kept.
void expect_working_memory(size_t temporaries, const std::vector<size_t>& outputs);

// Waits for XLA to free the last run's memory, which it does just after giving the results.
void await_working_memory();

// Frees the blocks that are being kept, and gives their size. None is kept until the next run.
size_t release_working_memory();

}  // namespace xlaplugin
