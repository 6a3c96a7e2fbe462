// XLA:CPU asks malloc for its temporaries and outputs at each run. malloc maps a large block
// afresh, and the run then faults on every page, or it keeps one in the arena of each thread that
// has asked. jaxlib takes no allocator, so its own imports of `posix_memalign` and `free` are
// pointed here, where such blocks are kept between runs. The rest of the process is unaffected, and
// all are malloc's own.
#pragma once

#include <cstddef>
#include <vector>

namespace xlaplugin {

// From now on a request of jaxlib's for exactly one of these sizes is taken for a run's.
void expect_working_memory(size_t temporaries, const std::vector<size_t>& outputs);

// For when all runs have given their results. XLA frees the last one's memory a moment later.
void await_working_memory();

// Frees the blocks that are being kept, and gives their size. None is kept until the next run.
size_t release_working_memory();

}  // namespace xlaplugin
