// Between tensors and the cells behind them.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/device.h"
#include "trace/allocator.h"

namespace xlaplugin {

inline bool is_xla(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kXla;
}

// A 0-dim float32 or float64 on the CPU, whose memory has its value.
inline bool is_plain_number(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0 && tensor.has_storage() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
         (tensor.scalar_type() == c10::kFloat || tensor.scalar_type() == c10::kDouble);
}

inline Cell& cell_of(const at::Tensor& tensor) {
  return cell_of(tensor.storage(), tensor.scalar_type());
}

inline Geometry geometry_of(const at::Tensor& tensor) {
  return {tensor.scalar_type(),    tensor.sizes(),   tensor.strides(),
          tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()};
}

inline Layout layout_of(const at::Tensor& tensor) { return layout_of(geometry_of(tensor)); }

// Like `cell_of`, but raises if the tensor reaches past the end of its storage.
Cell& checked_cell(const at::Tensor& tensor);

// Both need the trace lock.
Value read(const at::Tensor& tensor);
void write(const at::Tensor& tensor, Value value);

// hooks.cpp
void register_device();

// storage.cpp
size_t bytes_needed(const at::Tensor& tensor);   // From the start of its storage.
int32_t placement_of(const at::Tensor& tensor);  // Takes the trace lock.
Value value_of(const at::Tensor& tensor);        // Of its whole cell. Takes the trace lock.
at::Tensor allocate(const Layout& layout);
void resize(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// copies.cpp: a CPU tensor with the same elements, which may be device memory and is read-only.
at::Tensor view_on_host(const at::Tensor& tensor);

}  // namespace xlaplugin
