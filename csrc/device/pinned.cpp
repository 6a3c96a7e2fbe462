// Pinned memory is ordinary host memory that answers `is_pinned()`: PJRT stages its own transfers.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "device/device.h"

namespace xlaplugin {
namespace {

std::mutex mutex;
auto& pinned = *new std::unordered_set<const void*>;

void delete_pinned(void* data) {
  {
    std::lock_guard lock(mutex);
    pinned.erase(data);
  }
  c10::free_cpu(data);
}

struct PinnedAllocator final : at::HostAllocator {
  // One DataLoader may fork its workers while the pinning thread of another holds the lock.
  PinnedAllocator() {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(nbytes, 1));
    std::lock_guard lock(mutex);
    pinned.insert(data);
    return {data, data, delete_pinned, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  // It keeps nothing back, and an upload is over when it returns.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

// Without one, `torch.accelerator.empty_host_cache` follows a null pointer.
auto* const host_allocator = [] {
  auto* allocator = new PinnedAllocator;
  at::setHostAllocator(kXla, allocator);
  return allocator;
}();

}  // namespace

c10::Allocator* pinned_allocator() { return host_allocator; }

bool is_pinned(const void* data) {
  std::lock_guard lock(mutex);
  return pinned.contains(data);
}

}  // namespace xlaplugin
