// Captured graphs as Python and `torch.accelerator.Graph` see them.
#include "aten/host.h"
#include "aten/replay.h"
#include "device/device.h"
#include "python/bindings.h"

// Before torch 2.12 there is only `torch.xla.XLAGraph`.
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>

namespace xlaplugin {
namespace {

// Passes each call on to an `XLAGraph`.
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  AcceleratorGraph() : graph_(in_python([] { return keep(bridge.attr("XLAGraph")()); })) {}

  void capture_begin(c10::MempoolId_t, at::GraphCaptureMode) override { call("capture_begin"); }
  void capture_end() override { call("capture_end"); }
  void instantiate() override { call("instantiate"); }
  void replay() override { call("replay"); }
  void reset() override { call("reset"); }
  c10::MempoolId_t pool() const override { return {0, 0}; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& path) override { call("debug_dump", path); }

 private:
  void call(const char* method, const auto&... arguments) {
    in_python([&] { borrow(graph_).attr(method)(arguments...); });
  }

  PyRef graph_;
};

void register_graph() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kXla), [](at::GraphImplArgs) {
    return std::make_unique<AcceleratorGraph>();
  });
}

}  // namespace
}  // namespace xlaplugin
#else
static void register_graph() {}
#endif

namespace xlaplugin {

void host::refuse_read() {
  in_python([] { bridge.attr("refuse_read")(); });
}

void bind_graphs(py::module_& module) {
  py::class_<Replay>(module, "Replay")
      .def_static("begin", &Replay::begin)
      .def_static("end", &Replay::end)
      .def("play", &Replay::play)
      .def("launch", [](const Replay& self) { return launch_of(self.graph()); });
  module.def("is_capturing_graph", [] { return is_capturing_graph; });
  module.def("register_graph", register_graph);
}

}  // namespace xlaplugin
