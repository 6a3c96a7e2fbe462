// Memory for the large tensors that ATen's CPU kernels make for the device. malloc returns such
// blocks to the system as they are freed, so every step would fault on each of their pages. The
// pool keeps them until they have gone unused for two seconds. Other CPU tensors get torch's own
// memory.
#pragma once

#include <cstddef>

namespace xlaplugin {

// While one exists, this thread's CPU tensors come from the pool, unless the device is an
// accelerator.
class PooledMemory {
 public:
  PooledMemory();
  PooledMemory(const PooledMemory&) = delete;
  ~PooledMemory();
};

// Returns the pool's free memory to the system.
void release_host_pool();

}  // namespace xlaplugin
