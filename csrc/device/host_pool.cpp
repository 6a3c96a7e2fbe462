#include "device/host_pool.h"

#include <ATen/ceil_div.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "device/device.h"

namespace xlaplugin {
namespace {

constexpr size_t kMinPooledBytes = 1 << 17;    // From this size on, malloc may map a block.
constexpr size_t kMinMappedBytes = 1 << 28;    // Pages cost nothing until they are touched.
constexpr size_t kMinUnmappedBytes = 1 << 22;  // A process may have only so many mappings.
constexpr std::chrono::seconds kPeriod(2);

const size_t page_bytes = sysconf(_SC_PAGESIZE);
thread_local int pooling_scopes = 0;

// Takes the smallest free range that fits, and joins neighbours as they are freed.
class Pool {
 public:
  // Null if the system has no memory.
  void* take(size_t nbytes) {
    nbytes = at::round_up(nbytes, page_bytes);
    std::lock_guard lock(mutex);
    auto best = free_.end();
    for (auto range = free_.begin(); range != free_.end(); ++range) {
      if (range->second >= nbytes && (best == free_.end() || range->second < best->second)) {
        best = range;
      }
    }
    if (best == free_.end() && (best = grow(nbytes)) == free_.end()) return nullptr;
    auto [block, size] = *best;
    free_.erase(best);
    if (size > nbytes) free_[block + nbytes] = size - nbytes;
    taken_[block] = nbytes;
    recent_peak_ = std::max(recent_peak_, used_ += nbytes);
    peak_ = std::max(peak_, used_);
    return block;
  }

  // False for a block that is not the pool's.
  bool give_back(void* block) {
    if (reinterpret_cast<uintptr_t>(block) & (page_bytes - 1)) return false;
    std::lock_guard lock(mutex);
    auto found = taken_.extract(block);
    if (!found) return false;
    used_ -= found.mapped();
    auto range = free_.emplace(static_cast<char*>(block), found.mapped()).first;
    join_with_next(range);
    if (range != free_.begin()) join_with_next(std::prev(range));
    try {
      if (!is_watched) std::thread([this] { watch(); }).detach();
      is_watched = true;
    } catch (const std::system_error&) {  // A deleter must not throw.
      release();
    }
    return true;
  }

  // Needs the lock.
  void release() {
    std::erase_if(free_, [](const auto& range) {
      auto [first, size] = range;
      if (size >= kMinUnmappedBytes && munmap(first, size) == 0) return true;
      madvise(first, size, MADV_DONTNEED);
      return false;
    });
    peak_ = used_;
  }

  std::mutex mutex;
  bool is_watched = false;

 private:
  using Ranges = std::map<char*, size_t>;

  Ranges::iterator grow(size_t nbytes) {
    release();  // What is free would otherwise add to the peak.
    size_t size = std::max(nbytes, kMinMappedBytes);
    void* first = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (first == MAP_FAILED) return free_.end();
    madvise(first, size, MADV_HUGEPAGE);
    return free_.emplace(static_cast<char*>(first), size).first;
  }

  void join_with_next(Ranges::iterator range) {
    auto next = std::next(range);
    if (next == free_.end() || range->first + range->second != next->first) return;
    range->second += next->second;
    free_.erase(next);
  }

  // Releases the free memory after a period that has needed no more than half of it.
  void watch() {
    while (true) {
      std::this_thread::sleep_for(kPeriod);
      std::lock_guard lock(mutex);
      size_t recent = std::exchange(recent_peak_, 0);
      if (2 * recent > peak_ + used_) continue;
      release();
      if (!(is_watched = recent > 0)) return;
    }
  }

  Ranges free_;
  std::unordered_map<void*, size_t> taken_;
  size_t used_ = 0, peak_ = 0;  // The peak is since the last release.
  size_t recent_peak_ = 0;      // 0 if nothing was taken in this period.
};

auto& pool = *new Pool;

// Stands in front of torch's allocator, which has no setting for one thread.
class PoolAllocator final : public c10::Allocator {
 public:
  PoolAllocator() {
    theirs = c10::GetCPUAllocator();
    pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); },
                   [] { pool.is_watched = false, pool.mutex.unlock(); });
    // oneDNN frees its blocks by their address alone.
    if (theirs->raw_deleter()) c10::SetCPUAllocator(this);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    bool is_pooled = nbytes >= kMinPooledBytes && nbytes <= PTRDIFF_MAX && pooling_scopes;
    void* block = is_pooled ? pool.take(nbytes) : nullptr;
    return block ? c10::DataPtr(block, block, free_either, c10::kCPU) : theirs->allocate(nbytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_either; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

 private:
  static void free_either(void* block) {
    if (!pool.give_back(block)) theirs->raw_deallocate(block);
  }

  static inline c10::Allocator* theirs = nullptr;
};

}  // namespace

PooledMemory::PooledMemory() {
  if (!is_accelerator) [[maybe_unused]]
    static auto* once = new PoolAllocator;
  ++pooling_scopes;
}

PooledMemory::~PooledMemory() { --pooling_scopes; }

void release_host_pool() {
  std::lock_guard lock(pool.mutex);
  pool.release();
}

}  // namespace xlaplugin
