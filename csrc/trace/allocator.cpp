#include "trace/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>

#include "device/device.h"
#include "device/host_pool.h"
#include "device/working_memory.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

std::atomic<int64_t> live_bytes{0};
std::atomic<int64_t> peak_bytes{0};

void delete_cell(void* pointer) {
  auto* cell = static_cast<Cell*>(pointer);
  live_bytes -= static_cast<int64_t>(cell->nbytes);
  delete cell;
}

struct CellAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    int64_t live = live_bytes += static_cast<int64_t>(nbytes);
    if (live > peak_bytes && !is_retracing()) peak_bytes = live;
    auto* cell = new Cell(nbytes);
    if (const StandIns* stand_ins = current_stand_ins()) cell->born_in = stand_ins->id;
    return {cell, cell, delete_cell, xla_device()};
  }

  void copy_data(void* to, const void* from, size_t) const override {
    std::lock_guard lock(trace_mutex());
    static_cast<Cell*>(to)->copy_bytes(*static_cast<Cell*>(const_cast<void*>(from)));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = live_bytes;
    stats.allocated_bytes[0].peak = peak_bytes;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return host::free_and_total_memory();
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    release_working_memory();
    release_host_pool();
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak_bytes = live_bytes.load(); }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new CellAllocator;
  return allocator;
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr resized = device_allocator()->allocate(nbytes);
  if (StandIns* stand_ins = current_stand_ins()) {
    stand_ins->resize(storage, real_cell_of(storage), nbytes);
  } else {
    device_allocator()->copy_data(resized.get(), &cell_of(storage), nbytes);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(nbytes);
}

}  // namespace xlaplugin
