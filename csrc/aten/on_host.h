// Values in the host's memory, as tensors for ATen's CPU kernels.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include "aten/untraced.h"
#include "device/host_pool.h"
#include "trace/cell.h"

namespace xlaplugin {

// The user's modes, autograd, autocast, tracer and profiler see none of the calls made under this.
class OnHost {
 public:
  OnHost() {
    if (at::hasCallbacks()) no_profiler_.emplace();
  }

 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  std::optional<at::DisableRecordFunctionGuard> no_profiler_;
  Untraced no_tracer_;
  PooledMemory pooled_;
};

inline at::Tensor empty_on_host(const Layout& layout) {
  return at::detail::empty_strided_cpu(layout.sizes, layout.strides, layout.dtype);
}

// A tensor over `storage`, on the storage's device.
at::Tensor tensor_over(const c10::Storage& storage, const Geometry& view);

// Needs `data.host`.
inline at::Tensor tensor_of(const Data& data) {
  return tensor_over(data.host, {data.dtype, data.sizes, data.strides});
}

// Whether `tensor` fills its storage exactly, and nothing else can reach that memory.
bool is_sole_owner(const at::Tensor& tensor);

// Makes `data` hold a CPU tensor, which is copied first unless `is_sole_owner`.
void hold(Data& data, at::Tensor tensor);
c10::intrusive_ptr<Data> data_of(at::Tensor tensor);

// The same elements with the strides of `layout`. It is `tensor` itself if they agree.
at::Tensor laid_out(const at::Tensor& tensor, const Layout& layout);

// The cell's bytes in the host's memory, as its tensors address them, or null if its value is
// pending or only on the device. To write, the cell first gets memory that is its own. Needs the
// trace lock and `OnHost`.
const c10::Storage* bytes_on_host(Cell& cell, const Geometry& view, bool writes);

// Swaps the cell's value without telling the OpLog, unlike `Cell::set`. Needs the trace lock.
void exchange_data(Cell& cell, c10::intrusive_ptr<Data> data);

}  // namespace xlaplugin
