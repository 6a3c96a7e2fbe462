#include "device/working_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "device/host_pool.h"
#include "device/imports.h"

namespace xlaplugin {
namespace {

// Our blocks are aligned to a huge page, so `take_back` can free an unaligned pointer with no lock.
constexpr size_t kHugePage = 1 << 21;

using Sizes = std::unordered_map<void*, size_t>;

struct Blocks {
  std::mutex mutex;
  std::condition_variable returned;
  bool is_idle = true;

  // One block serves the temporaries of any program that needs no more.
  std::unordered_set<size_t> working_sizes;
  Sizes working;
  void* kept = nullptr;
  size_t kept_bytes = 0;

  // An output may live for long, so it gets only a block of its own size.
  std::unordered_set<size_t> output_sizes;
  Sizes outputs;
  std::unordered_multimap<size_t, void*> spare;
  size_t recent_outputs = 0;  // Lent since the last wait.
};

auto& blocks = *new Blocks;

size_t free_spare() {
  size_t total = 0;
  for (auto [size, block] : std::exchange(blocks.spare, {})) total += size, std::free(block);
  return total;
}

int make(void** block, size_t nbytes) {
  int error = posix_memalign(block, kHugePage, nbytes);
  if (!error) madvise(*block, nbytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return error;
}

int lend_working(void** block, size_t nbytes) {
  *block = std::exchange(blocks.kept, nullptr);
  size_t size = std::exchange(blocks.kept_bytes, 0);
  if (size < nbytes) {
    std::free(std::exchange(*block, nullptr));
    if (int error = make(block, size = nbytes)) return error;
  }
  blocks.working[*block] = size;
  return 0;
}

int lend_output(void** block, size_t nbytes) {
  if (auto found = blocks.spare.extract(nbytes)) {
    *block = found.mapped();
  } else {
    free_spare();  // This keeps the total at or below its peak in use.
    if (int error = make(block, nbytes)) return error;
  }
  blocks.outputs[*block] = nbytes;
  ++blocks.recent_outputs;
  return 0;
}

int lend(void** block, size_t alignment, size_t nbytes) {
  if (nbytes >= kHugePage && alignment <= kHugePage) {
    std::lock_guard lock(blocks.mutex);
    bool is_output = blocks.output_sizes.contains(nbytes);
    if (is_output || blocks.working_sizes.contains(nbytes)) {
      blocks.is_idle = false;
      return is_output ? lend_output(block, nbytes) : lend_working(block, nbytes);
    }
  }
  return posix_memalign(block, alignment, nbytes);
}

void take_back(void* block) {
  if (block && reinterpret_cast<uintptr_t>(block) % kHugePage == 0) {
    std::lock_guard lock(blocks.mutex);
    // An entry would be stale if code outside jaxlib had freed its block.
    auto is_worth_keeping = [&](size_t size) {
      return !blocks.is_idle && size <= malloc_usable_size(block);
    };
    if (auto found = blocks.outputs.extract(block); found && is_worth_keeping(found.mapped())) {
      blocks.spare.emplace(found.mapped(), std::exchange(block, nullptr));
    } else if (found = blocks.working.extract(block); found) {
      if (found.mapped() > blocks.kept_bytes && is_worth_keeping(found.mapped())) {
        block = std::exchange(blocks.kept, block);
        blocks.kept_bytes = found.mapped();
      }
    }
    blocks.returned.notify_all();
  }
  std::free(block);
}

bool redirect_jaxlib() {
  constexpr auto library = "/libjax_common.so";
  return redirect_import(library, "free", reinterpret_cast<void*>(take_back)) &&
         redirect_import(library, "posix_memalign", reinterpret_cast<void*>(lend));
}

}  // namespace

void expect_working_memory(size_t temporaries, const std::vector<size_t>& outputs) {
  [[maybe_unused]] static bool once = redirect_jaxlib();
  if (temporaries >= kHugePage)
    release_host_pool();  // The program takes over from the interpreter.
  std::lock_guard lock(blocks.mutex);
  if (temporaries >= kHugePage) blocks.working_sizes.insert(temporaries);
  for (size_t nbytes : outputs) {
    if (nbytes >= kHugePage) blocks.output_sizes.insert(nbytes);
  }
}

void await_working_memory() {
  std::unique_lock lock(blocks.mutex);
  blocks.returned.wait_for(lock, std::chrono::milliseconds(20),
                           [] { return blocks.working.empty(); });
  blocks.working.clear();  // Any block that is still lent holds a tensor of that size.
  // Dead outputs are freed just afterwards. The wait is short, since live ones never come back.
  blocks.returned.wait_for(lock, std::chrono::microseconds(300),
                           [] { return blocks.spare.size() >= blocks.recent_outputs; });
  blocks.recent_outputs = 0;
}

size_t release_working_memory() {
  std::lock_guard lock(blocks.mutex);
  blocks.is_idle = true;
  std::free(std::exchange(blocks.kept, nullptr));
  return std::exchange(blocks.kept_bytes, 0) + free_spare();
}

}  // namespace xlaplugin
