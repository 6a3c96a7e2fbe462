#include "device/working_memory.h"

#include <link.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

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

// Where the library holds the address of a function that it imports. Null if that is read-only.
void** import_of(const dl_phdr_info& library, std::string_view function) {
  std::unordered_map<int64_t, ElfW(Addr)> tags;
  ElfW(Addr) sealed = 0, sealed_bytes = 0;
  for (const auto& header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (header.p_type == PT_GNU_RELRO) sealed = header.p_vaddr, sealed_bytes = header.p_memsz;
    if (header.p_type != PT_DYNAMIC) continue;
    auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + header.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  // glibc, for which jaxlib is built, has made these addresses absolute.
  auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tags[DT_SYMTAB]);
  auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  auto* imports = reinterpret_cast<const ElfW(Rela)*>(tags[DT_JMPREL]);
  if (tags[DT_PLTREL] != DT_RELA || tags[DT_JMPREL] < library.dlpi_addr) return nullptr;
  for (const auto& slot : std::span(imports, tags[DT_PLTRELSZ] / sizeof(*imports))) {
    if (names + symbols[ELF64_R_SYM(slot.r_info)].st_name != function) continue;
    if (slot.r_offset - sealed < sealed_bytes) return nullptr;
    return reinterpret_cast<void**>(library.dlpi_addr + slot.r_offset);
  }
  return nullptr;
}

int redirect_if_jaxlib(dl_phdr_info* library, size_t, void*) {
  if (!std::string_view(library->dlpi_name).ends_with("/libjax_common.so")) return 0;
  void **allocates = import_of(*library, "posix_memalign"), **frees = import_of(*library, "free");
  if (allocates && frees) {
    std::atomic_ref{*frees}.store(reinterpret_cast<void*>(take_back));
    std::atomic_ref{*allocates}.store(reinterpret_cast<void*>(lend));
  }
  return 1;
}

}  // namespace

void expect_working_memory(size_t temporaries, const std::vector<size_t>& outputs) {
  [[maybe_unused]] static int once = dl_iterate_phdr(redirect_if_jaxlib, nullptr);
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
