// The extension module; torch_xlaplugin/_C.pyi describes it.
#include <pthread.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "aten/observation.h"
#include "aten/recorder.h"
#include "aten/statistics.h"
#include "aten/tensors.h"
#include "kernels/attention.h"
#include "python/bindings.h"
#include "python/signals.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

void install(py::object bridge, const std::vector<std::string>& operators) {
  set_bridge(std::move(bridge));
  register_device();
  register_recorder(operators);
  // A forked child drops the tensors that it inherits, which takes the lock.
  pthread_atfork([] { trace_mutex().lock(); }, [] { trace_mutex().unlock(); },
                 [] {
                   trace_mutex().unlock();
                   stop_releasing();
                 });
}

// In a forked child, where the destructors of `objects` and of XLA's statics would wait for threads
// that only the parent has.
void abandon_at_exit(py::object objects) {
  objects.release();
  on_exit(
      [](int status, void*) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("install", install);
  module.def("stop_releasing", stop_releasing);
  module.def("abandon_at_exit", abandon_at_exit);
  module.def("dtype_of", [](int code) { return dtype_object(static_cast<c10::ScalarType>(code)); });
  module.def("default_generator", [] { return default_generator(); });
  module.def("fuse_attention_dropout", [](bool fuse) { fuses_attention_dropout = fuse; });

  module.def("counters", nonzero_counters);
  module.def("clear_counters", clear_counters);
  module.def("clear_tracing_time", clear_tracing_time);
  module.def("tracing_time", [] {
    TracingTime time = tracing_time();
    return py::make_tuple(time.count, time.total_ns, time.samples);
  });

  module.attr("LINE_BITS") = kLineBits;
  module.attr("SCOPE_BITS") = kScopeBits;
  module.def("recorded_operators", recorded_operators);
  module.def("exchange_scope", exchange_scope);
  module.def("watch_fallbacks", watch_fallbacks);
  module.def("current_fallback", current_fallback);
  module.def("take_fallbacks", [] {
    py::list all;
    for (const auto& [name, start, end, thread, site] : take_fallbacks()) {
      all.append(py::make_tuple(name, start, end, thread, site));
    }
    return all;
  });

  py::class_<HeldSignals>(module, "HeldSignals")
      .def(py::init())
      .def("__enter__", &HeldSignals::hold)
      .def("__exit__", [](HeldSignals& self, const py::args&) { self.release(); });
  module.def("signals_are_waiting", &HeldSignals::are_waiting);

  bind_launch(module);
  bind_placement(module);
}

}  // namespace xlaplugin
