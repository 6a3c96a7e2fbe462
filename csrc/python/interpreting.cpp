// Tapes, and the choice of how to run, as Python sees them.
#include "aten/at_once.h"
#include "aten/host.h"
#include "aten/tape.h"
#include "aten/tensors.h"
#include "python/bindings.h"

namespace xlaplugin {
namespace {

py::object launch_or_none(std::optional<Graph> graph) {
  return graph ? launch_of(std::move(*graph)) : py::none();
}

// The graph of the calls in this segment that have computed `tensors`, or all that is alive.
py::object rehearse_so_far(const std::vector<at::Tensor>& tensors) {
  Tape tape;
  std::vector<std::pair<int32_t, at::Tensor>> wanted;
  {
    std::lock_guard lock(trace_mutex());
    if (current_tape().calls.empty()) return py::none();
    for (const at::Tensor& tensor : tensors) {
      if (cell_of(tensor).is_pending()) return py::none();
      wanted.emplace_back(taped_index(cell_of(tensor)), tensor);
    }
    tape = current_tape();
    tape.cells = step_trace().taped;
  }
  return launch_or_none(tape.rehearse(wanted));
}

// The operator, the shapes of its operands, and its site.
py::object first_rare(const Tape& tape) {
  if (tape.first_rare < 0) return py::none();
  const Tape::Call& call = tape.calls[tape.first_rare];
  py::list shapes;
  for (const Layout& layout : call.entry->description->operands) {
    shapes.append(std::vector<int64_t>(layout.sizes.begin(), layout.sizes.end()));
  }
  return py::make_tuple(call.entry->description->op.operator_name().name, shapes, call.site);
}

}  // namespace

void host::segment_ended(std::shared_ptr<Tape> tape) {
  in_python([&] { bridge().attr("segment_ended")(std::move(tape)); });
}

void bind_interpreting(py::module_& module) {
  py::class_<Stretch>(module, "Stretch")
      .def_readonly("hash", &Stretch::hash)
      .def_readonly("calls", &Stretch::calls)
      .def_readonly("work_ns", &Stretch::work_ns);

  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape")
      .def_readonly("all", &Tape::all)
      .def_readonly("stretches", &Tape::stretches)
      .def_readonly("spent_ns", &Tape::spent_ns)
      .def_readonly("waited_ns", &Tape::waited_ns)
      .def_readonly("recorded", &Tape::recorded)
      .def_readonly("needs_compile", &Tape::needs_compile)
      .def("first_rare", first_rare)
      .def("heat", [](const Tape& tape, const Stretch& part) { tape.heat(part.begin, part.end); })
      .def("rehearse", [](const Tape& tape) { return launch_or_none(tape.rehearse({})); });

  module.def("set_execution", [](int code) { set_execution(static_cast<Execution>(code)); });
  module.def("cool", cool);
  module.def("interprets", interprets);
  module.def("end_segment", [] {
    std::lock_guard lock(trace_mutex());
    return end_segment(/*wanted=*/true);
  });
  module.def("rehearse_so_far", rehearse_so_far);
  module.def("note_no_runs", [] { set_runs_in_flight(false); });
  module.def("reads_at_once", reads_at_once);
}

}  // namespace xlaplugin
