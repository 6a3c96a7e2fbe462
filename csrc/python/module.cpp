// The extension module; torch_xlaplugin/_C.pyi describes it.
#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "aten/eager_dispatch.h"
#include "aten/observation.h"
#include "aten/recorder.h"
#include "aten/statistics.h"
#include "aten/tensors.h"
#include "cpu/aten_call.h"
#include "cpu/denormals.h"
#include "device/imports.h"
#include "device/working_memory.h"
#include "python/bindings.h"
#include "python/signals.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

void install(py::object bridge_module, const std::vector<std::string>& operators) {
  bridge = bridge_module.release();
  register_device();
  register_recorder(operators);
  // A forked child drops the tensors that it inherits, which takes the lock.
  pthread_atfork([] { trace_mutex().lock(); }, [] { trace_mutex().unlock(); },
                 [] {
                   trace_mutex().unlock();
                   stop_releasing();
                   execution_mode = Execution::kCompile;  // Python then refuses a read.
                 });
}

// For an exit that cannot wait for XLA's threads: a forked child lacks them, and a compile in the
// background may need minutes. The destructors of `objects` and of XLA's statics would wait.
void abandon_at_exit(py::object objects) {
  objects.release();
  // From now on Python ends a thread that asks for the GIL, and unwinding jaxlib's frames would
  // crash. So such a thread waits here for the process to exit. Python is a library, or the
  // program.
  void (*wait)(void*) = [](void*) {
    while (true) pause();
  };
  Dl_info python;
  dladdr(reinterpret_cast<void*>(PyEval_RestoreThread), &python);
  for (const char* library : {python.dli_fname, ""}) {
    if (redirect_import(library, "pthread_exit", reinterpret_cast<void*>(wait))) break;
  }
  on_exit(
      [](int status, void*) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

// Adds 1 to each of an optimizer's step counts, if all are plain floats on the CPU.
bool count_on(const std::vector<at::Tensor>& counts) {
  bool are_plain = std::ranges::all_of(counts, [](const at::Tensor& count) {
    return is_plain_number(count) && !count.requires_grad() && !count.is_inference();
  });
  if (!are_plain) return false;
  for (const at::Tensor& count : counts) {
    count.scalar_type() == c10::kFloat ? ++*count.data_ptr<float>() : ++*count.data_ptr<double>();
    count.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("install", install);
  module.def("stop_releasing", stop_releasing);
  module.def("abandon_at_exit", abandon_at_exit);
  module.def("dtype_of", [](int code) { return static_cast<c10::ScalarType>(code); });
  module.def("code_of", [](c10::ScalarType dtype) { return static_cast<int>(dtype); });
  module.def("expect_working_memory", expect_working_memory);
  module.def("await_working_memory", await_working_memory,
             py::call_guard<py::gil_scoped_release>());
  module.def("release_working_memory", release_working_memory);
  module.def("count_on", count_on);
  module.def("follow_denormal_mode", follow_denormal_mode);
  module.def("has_denormal_mode", has_denormal_mode);
  module.def("pause_openmp", pause_openmp, py::call_guard<py::gil_scoped_release>());
  module.def("kernel_error", kernel_error);
  module.def("record", [](const std::string& name) { register_recorder({name}); });
  module.def("default_generator", [] { return default_generator(); });
  module.def("device_index", [] { return static_cast<int>(device_index); });
  module.def("set_device_index", [](c10::DeviceIndex index) { device_index = index; });
  module.def("set_locks_pages", [](bool locks) { locks_pages = locks; });
  module.def("set_accelerator", [](bool is_one) { is_accelerator = is_one; });

  module.def("counters", nonzero_counters);
  module.def("clear_counters", clear_counters);
  module.def("clear_metrics", clear_metrics);
  module.def("count", [](const std::string& name) { ++counter(name); });
  module.def("sample", [](const std::string& name, int64_t value) { sample(metric(name), value); });
  module.def("metrics", [] {
    py::dict all;
    for (const auto& [name, metric] : sampled_metrics()) {
      all[py::str(name)] = py::make_tuple(metric.count, metric.total, metric.samples);
    }
    return all;
  });

  module.attr("CUDA_ADVICE") = kCudaAdvice;
  module.attr("LINE_BITS") = kLineBits;
  module.attr("SCOPE_BITS") = kScopeBits;
  module.def("activity", [] { return Activity::count.load(); });
  module.def("exchange_scope", exchange_scope);
  module.def("set_watched", [](bool watch) { is_watched = watch; });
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
  bind_cuda_alias(module);
  bind_graphs(module);
  bind_interpreting(module);
  bind_placement(module);
}

}  // namespace xlaplugin
