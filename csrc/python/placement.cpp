// The sharding marks of cells, and their buffers, as Python sees them.
#include "aten/tensors.h"
#include "python/bindings.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

// The buffer or snapshot of this tensor, which may be padded. None if it needs computing or has
// failed.
py::object peek(const at::Tensor& tensor) {
  Value value;
  {
    std::lock_guard lock(trace_mutex());
    if (const Cell& cell = cell_of(tensor); cell.is_whole(geometry_of(tensor))) value = cell.value;
  }
  Data* data = value.data();
  if (!data || data->is_poisoned()) return py::none();
  if (data->buffer) return buffer_of(*data);
  return data->host ? py::object(snapshot_of(*data)) : py::none();
}

void assign(const at::Tensor& tensor, const py::object& buffer) {
  auto data = c10::make_intrusive<Data>(tensor.scalar_type(), tensor.sizes());
  data->buffer = keep(buffer);
  std::lock_guard lock(trace_mutex());
  write(tensor, {std::move(data), 0});
}

}  // namespace

void bind_placement(py::module_& module) {
  module.def("defer_uploads", [] { step_trace().sharded = true; });
  module.def("placement", placement_of);
  module.def("set_placement", [](const at::Tensor& tensor, int32_t placement) {
    std::lock_guard lock(trace_mutex());
    cell_of(tensor).placement = placement;
  });
  module.def("peek", peek);
  module.def("assign", assign);
  // Another library has the buffer too. It counts as a holder for ever, so no run donates it.
  module.def("lend", [](const at::Tensor& tensor) {
    std::lock_guard lock(trace_mutex());
    if (Data* data = cell_of(tensor).value.data()) ++data->holders;
  });
}

}  // namespace xlaplugin
