// Allocation, views and resizing. They change metadata only, with ATen's own code where it has any.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_efficientzerotensor_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "aten/tensors.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::ScalarType checked_dtype(std::optional<c10::ScalarType> dtype,
                              std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  if (device) check_device(*device);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, device_allocator(), kKeys,
                                   checked_dtype(dtype, device, pin_memory), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                           checked_dtype(dtype, device, pin_memory));
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef sizes,
                          std::optional<c10::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  if (self.sizes() != sizes) resize(self, sizes, c10::contiguous_strides(sizes));
  if (format) {
    TORCH_CHECK(*format != c10::MemoryFormat::Preserve, "Unsupported memory format", *format);
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;
}

// `torch.load` fills a storage with bytes and then sets a tensor to it. Converting them once
// spares every step that only reads the tensor.
void adopt_dtype(const at::Tensor& tensor) {
  if (tensor.itemsize() == 1 || tensor.numel() == 0) return;
  std::lock_guard lock(trace_mutex());
  Cell& cell = cell_of(tensor);
  if (!cell.value || cell.layout.dtype != c10::ScalarType::Byte) return;
  if (tensor.nbytes() != cell.nbytes) return;
  auto sizes =
      tensor.is_contiguous() ? c10::DimVector(tensor.sizes()) : c10::DimVector{tensor.numel()};
  cell.retype({tensor.scalar_type(), sizes, c10::contiguous_strides(sizes)});
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize(self, sizes, strides.empty() ? c10::contiguous_strides(sizes) : c10::DimVector(strides));
  adopt_dtype(self);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, allocate({self.scalar_type(), {0}, {1}}).storage(), 0, {0}, {});
}

// `Module.to` keeps each Parameter, and so tied weights, only if it may assign to its `.data`.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.is_cuda() || is_xla(tensor));
  };
  return (is_dense(self) && is_dense(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

size_t bytes_needed(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

// A storage can shrink under its tensors, which FSDP does to free parameters.
Cell& checked_cell(const at::Tensor& tensor) {
  Cell& cell = cell_of(tensor);
  TORCH_CHECK(bytes_needed(tensor) <= cell.nbytes, "An xla tensor of shape ", tensor.sizes(),
              " needs ", bytes_needed(tensor), " bytes, but its storage has ", cell.nbytes);
  return cell;
}

Value read(const at::Tensor& tensor) { return checked_cell(tensor).read(geometry_of(tensor)); }

void write(const at::Tensor& tensor, Value value) {
  checked_cell(tensor).write(geometry_of(tensor), std::move(value));
}

int32_t placement_of(const at::Tensor& tensor) {
  std::lock_guard lock(trace_mutex());
  return cell_of(tensor).placement;
}

Value value_of(const at::Tensor& tensor) {
  std::lock_guard lock(trace_mutex());
  return cell_of(tensor).value;
}

at::Tensor allocate(const Layout& layout) {
  return at::detail::empty_strided_generic(layout.sizes, layout.strides, device_allocator(), kKeys,
                                           layout.dtype);
}

void resize(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  size_t nbytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (nbytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), nbytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(at::native::_efficientzerotensor));
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

// With a backend kernel, a composite operator no longer serves the autograd key.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace xlaplugin
