// Storages are cells. Device memory itself belongs to PJRT, which allocates it when a graph runs.
#pragma once

#include <c10/core/Storage.h>

#include "trace/stand_ins.h"

namespace xlaplugin {

c10::Allocator* device_allocator();
void resize_storage(const c10::Storage& storage, size_t nbytes);

// A DataPtr's context cannot identify the cell, since torch swaps it to share a storage. A storage
// that is not resizable was made from a raw pointer, perhaps with an offset that leads to no cell.
// Only an unowned one is safe: `pickle` makes it, from the start of a storage, to read the bytes.
inline Cell& real_cell_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  TORCH_CHECK(pointer && (storage.resizable() || !pointer.get_context()),
              "This xla tensor was made from a raw pointer or a slice of a storage, but xla memory "
              "has no address. Use a view of the tensor, or torch.from_dlpack(tensor).");
  return *static_cast<Cell*>(pointer.get());
}

inline Cell& cell_of(const c10::Storage& storage, c10::ScalarType dtype = c10::kByte) {
  Cell& real = real_cell_of(storage);
  if (!StandIns::count.load(std::memory_order_relaxed)) [[likely]]
    return real;
  StandIns* stand_ins = current_stand_ins();
  return stand_ins ? stand_ins->of(storage, real, dtype) : real;
}

}  // namespace xlaplugin
