// Pinned memory. A large block is locked for the device when it is first uploaded. Locking is slow,
// so such a block is kept for reuse when it is freed. All other blocks are ordinary host memory.
#include <ATen/ceil_div.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>

#include "device/device.h"

namespace xlaplugin {
namespace {

constexpr size_t kMaxSpareBytes = 1 << 30;

struct Block {
  size_t mapped = 0;  // Its size, if it has pages of its own.
  bool is_locked = false;
};

std::mutex mutex;
auto& in_use = *new std::unordered_map<const void*, Block>;
auto& spare = *new std::multimap<size_t, void*>;  // Locked blocks, by size.

void delete_pinned(void* data) {
  std::unique_lock lock(mutex);
  Block block = in_use.extract(data).mapped();
  if (block.is_locked) return void(spare.emplace(block.mapped, data));
  lock.unlock();
  block.mapped ? void(munmap(data, block.mapped)) : c10::free_cpu(data);
}

// Gives up the spare blocks if they add up to more than `allowed`.
void release_spare(size_t allowed) {
  std::multimap<size_t, void*> blocks;
  {
    std::lock_guard lock(mutex);
    size_t total = 0;
    for (const auto& block : spare) total += block.first;
    if (total > allowed) blocks.swap(spare);
  }
  for (auto [size, data] : blocks) {
    if (host::unlock_pages(data)) munmap(data, size);
  }
}

std::pair<void*, Block> large_block(size_t nbytes) {
  // Batches of about one size should share blocks, and at most a fifth of one is wasted.
  size_t size = at::round_up(nbytes, std::bit_floor(nbytes) / 4);
  {
    std::lock_guard lock(mutex);
    if (auto found = spare.lower_bound(size); found != spare.end() && found->first <= 2 * size) {
      auto taken = spare.extract(found);
      return {taken.mapped(), {taken.key(), true}};
    }
  }
  release_spare(kMaxSpareBytes);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "The host cannot allocate ", nbytes,
                   " bytes of pinned memory.");
  return {data, {size}};
}

struct PinnedAllocator final : at::HostAllocator {
  // One DataLoader may fork its workers while the pinning thread of another holds the lock.
  PinnedAllocator() {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     // The child has no device, and no lock on any page.
                     locks_pages = false;
                     spare.clear();
                     for (auto& entry : in_use) entry.second.is_locked = false;
                     mutex.unlock();
                   });
  }

  c10::DataPtr allocate(size_t nbytes) override {
    auto [data, block] = nbytes >= kLargeBytes
                             ? large_block(nbytes)
                             : std::pair(c10::alloc_cpu(std::max<size_t>(nbytes, 1)), Block{});
    std::lock_guard lock(mutex);
    in_use[data] = block;
    return {data, data, delete_pinned, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  // An upload holds its block until it is over, so there is no event to wait for.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override { release_spare(0); }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

// Without a host allocator, `torch.accelerator.empty_host_cache` follows a null pointer.
auto* const host_allocator = [] {
  auto* allocator = new PinnedAllocator;
  at::setHostAllocator(kXla, allocator);
  return allocator;
}();

}  // namespace

c10::Allocator* pinned_allocator() { return host_allocator; }

bool is_pinned(const void* data) {
  std::lock_guard lock(mutex);
  return in_use.contains(data);
}

bool lock_pages(const void* data) {
  std::unique_lock lock(mutex);
  auto found = in_use.find(data);
  if (!locks_pages || found == in_use.end() || !found->second.mapped) return false;
  Block& block = found->second;
  if (std::exchange(block.is_locked, true)) return true;
  lock.unlock();
  if (host::lock_pages(data, block.mapped)) return true;
  lock.lock();
  return locks_pages = block.is_locked = false;
}

}  // namespace xlaplugin
