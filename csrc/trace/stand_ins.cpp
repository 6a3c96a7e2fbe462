#include "trace/stand_ins.h"

#include "trace/trace.h"

namespace xlaplugin {

Cell& StandIns::of(const c10::Storage& storage, const Cell& real, c10::ScalarType dtype) {
  Pair*& pair = by_storage_[storage.unsafeGetStorageImpl()];
  if (pair) return *pair->cell;
  pair = &pairs.emplace_back(storage.getWeakStorageImpl());
  Cell& cell = *(pair->cell = std::make_unique<Cell>(real.nbytes, /*stands_in=*/true));
  cell.placement = real.placement;
  if (real.born_in == id || !real.nbytes) return cell;
  pair->earlier = storage;
  cell.layout = pair->layout = real.value ? real.layout : flat(dtype, real.nbytes);
  auto data = c10::make_intrusive<Data>(cell.layout.dtype, cell.layout.sizes);
  data->placeholder = static_cast<int32_t>(pairs.size()) - 1;
  data->holders = 1;
  cell.value = pair->start = {std::move(data), 0};
  return cell;
}

void StandIns::resize(const c10::Storage& storage, const Cell& real, size_t nbytes) {
  Cell& cell = of(storage, real, c10::kByte);
  Pair& pair = *by_storage_[storage.unsafeGetStorageImpl()];
  TORCH_CHECK(!pair.earlier,
              "A tensor from before the capture of a graph cannot be resized in that capture.");
  auto resized = std::make_unique<Cell>(nbytes, /*stands_in=*/true);
  {
    std::lock_guard lock(trace_mutex());
    resized->copy_bytes(cell);
  }
  pair.cell = std::move(resized);
}

StandIns* current_stand_ins() {
  return StandIns::count.load(std::memory_order_relaxed) ? current_trace().stand_ins : nullptr;
}

}  // namespace xlaplugin
