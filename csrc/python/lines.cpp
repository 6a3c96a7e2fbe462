// Finds the user's line on the Python stack. Python is asked once per function and call site.
#include <Python.h>

#include <unordered_map>

#include "aten/host.h"
#include "python/bindings.h"

namespace xlaplugin::host {
namespace {

// As `Owner` in `_base/call_sites.py`.
enum class Owner { kUser, kLibrary, kEngine };

struct Function {
  py::object code;  // Held, so that no other code gets its address.
  Owner owner;
  std::unordered_map<int, int32_t> lines;  // By instruction.
};

// Guarded by the GIL. Entries are never removed, so references survive calls into Python.
auto& functions = *new std::unordered_map<PyObject*, Function>;

template <typename T>
py::object steal(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

Function& function_of(PyFrameObject* frame) {
  py::object code = steal(PyFrame_GetCode(frame));
  if (auto found = functions.find(code.ptr()); found != functions.end()) return found->second;
  auto owner = static_cast<Owner>(bridge.attr("owner_of")(code).cast<int>());
  return functions.try_emplace(code.ptr(), Function{code, owner, {}}).first->second;
}

int32_t find_line(bool within_backward) {
  for (py::object held = steal(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    Function& function = function_of(frame);
    if (function.owner == Owner::kEngine && within_backward) break;
    if (function.owner == Owner::kUser) {
      int instruction = PyFrame_GetLasti(frame);
      if (auto found = function.lines.find(instruction); found != function.lines.end()) {
        return found->second;
      }
      auto number = bridge.attr("line_of")(held).cast<int32_t>();
      return function.lines[instruction] = number;
    }
    held = steal(PyFrame_GetBack(frame));
  }
  return 0;
}

}  // namespace

int32_t line(bool within_backward) {
  // Autograd's own threads run no Python, and must not take the GIL while the interpreter exits.
  if (!PyGILState_GetThisThreadState()) return 0;
  return in_python([&] { return find_line(within_backward); });
}

}  // namespace xlaplugin::host
