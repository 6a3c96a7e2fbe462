// Operator logs and the execution mode, as Python sees them.
#include "aten/eager_dispatch.h"
#include "aten/host.h"
#include "aten/host_values.h"
#include "aten/op_log.h"
#include "aten/tensors.h"
#include "python/bindings.h"

namespace xlaplugin {
namespace {

py::object launch_or_none(std::optional<Graph> graph) {
  return graph ? launch_of(std::move(*graph)) : py::none();
}

// The graph of the calls in this segment that have computed `tensors`, or all that is alive.
py::object retrace_so_far(const std::vector<at::Tensor>& tensors) {
  OpLog op_log;
  std::vector<std::pair<int32_t, at::Tensor>> wanted;
  {
    std::lock_guard lock(trace_mutex());
    if (current_log().calls.empty()) return py::none();
    for (const at::Tensor& tensor : tensors) {
      if (cell_of(tensor).is_pending()) return py::none();
      wanted.emplace_back(logged_index(cell_of(tensor)), tensor);
    }
    op_log = current_log();
    op_log.cells = step_trace().logged;
  }
  return launch_or_none(op_log.retrace(wanted, /*skips=*/!wanted.empty()));
}

// The first rare call's operator, the shapes of its operands, and its site.
py::object first_rare(const OpLog& op_log) {
  if (op_log.first_rare < 0) return py::none();
  const OpLog::Call& call = op_log.calls[op_log.first_rare];
  py::list shapes;
  for (const Layout& layout : call.entry->description->operands) {
    shapes.append(std::vector<int64_t>(layout.sizes.begin(), layout.sizes.end()));
  }
  return py::make_tuple(call.entry->description->op.operator_name().name, shapes, call.site);
}

}  // namespace

void host::segment_ended(std::shared_ptr<OpLog> op_log) {
  in_python([&] { bridge.attr("segment_ended")(std::move(op_log)); });
}

void bind_interpreting(py::module_& module) {
  py::class_<HotTrace>(module, "HotTrace")
      .def_readonly("hash", &HotTrace::hash)
      .def_readonly("calls", &HotTrace::calls)
      .def_readonly("work_ns", &HotTrace::work_ns)
      .def_readonly("saved_ns", &HotTrace::saved_ns);

  py::class_<OpLog, std::shared_ptr<OpLog>>(module, "OpLog")
      .def_readonly("all", &OpLog::all)
      .def_readonly("hot_traces", &OpLog::hot_traces)
      .def_readonly("spent_ns", &OpLog::spent_ns)
      .def_readonly("waited_ns", &OpLog::waited_ns)
      .def_readonly("recorded", &OpLog::recorded)
      .def_readonly("needs_compile", &OpLog::needs_compile)
      .def("first_rare", first_rare)
      .def("gains_by", &OpLog::gains_by)
      .def("promote", &OpLog::promote)
      .def(
          "retrace",
          [](const OpLog& op_log, bool skips) { return launch_or_none(op_log.retrace({}, skips)); },
          py::arg("skips"));

  module.def("set_execution", [](int code) { execution_mode = static_cast<Execution>(code); });
  module.def("demote_all", demote_all);
  module.def("interprets", interprets);
  module.def("set_answers_reads", [](bool does) { answers_reads = does; });
  module.def("end_segment", [] {
    std::lock_guard lock(trace_mutex());
    return end_segment(/*wanted=*/true);
  });
  module.def("retrace_so_far", retrace_so_far);
  module.def("note_no_runs", [] { runs_in_flight = false; });
  module.def("eager_reads", [] { return eager_reads.load(); });
}

}  // namespace xlaplugin
