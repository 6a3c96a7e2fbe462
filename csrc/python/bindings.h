// Shared by the files that talk to Python. All of it needs the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "trace/cut.h"

namespace xlaplugin {

namespace py = pybind11;

// The module `torch_xlaplugin._torch.bridge`, whose functions C++ calls.
py::handle bridge();
void set_bridge(py::object module);

// Runs `body` with the GIL. A Python exception keeps its type on its way through the dispatcher.
template <typename Body>
auto in_python(const Body& body) {
  py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (py::error_already_set& raised) {
    raised.restore();
    python_error error;
    error.persist();
    throw error;
  }
}

inline PyRef keep(py::object object) { return PyRef(object.release().ptr()); }
inline py::object borrow(const PyRef& ref) { return py::reinterpret_borrow<py::object>(ref.get()); }

py::object dtype_object(c10::ScalarType dtype);

// A contiguous NumPy array of `data.host`, which is not written to afterwards.
py::array snapshot_of(Data& data);

// The buffer of data that has one. If it lies in a bundle, that is taken apart.
py::object buffer_of(Data& data);

// Gives data that has a finished buffer a view of it as its `host`, or gives false for a failed
// one.
bool view_buffer(Data& data);

// A read-only CPU tensor over a contiguous array.
at::Tensor tensor_over(const py::array& array, c10::ScalarType dtype);

py::object launch_of(Graph graph);

void bind_graphs(py::module_& module);
void bind_interpreting(py::module_& module);
void bind_launch(py::module_& module);
void bind_placement(py::module_& module);

}  // namespace xlaplugin
