// XLA:CPU asks malloc for one block of temporaries at each run. malloc maps a large one afresh, and
// the run then faults on every page: up to a quarter of a step. jaxlib takes no allocator, so its
// own imports of `posix_memalign` and `free` are pointed here, where one such block is kept between
// runs. The rest of the process is unaffected, and every block is malloc's own, whoever frees it.
#pragma once

#include <cstddef>

namespace xlaplugin {

// From now on a request of jaxlib's for exactly this size is taken for a run's temporaries.
void expect_working_memory(size_t nbytes);

// For when all runs have given their results. XLA frees the last one's block a moment later.
void await_working_memory();

// Frees the block that is being kept, and gives its size.
size_t release_working_memory();

}  // namespace xlaplugin
