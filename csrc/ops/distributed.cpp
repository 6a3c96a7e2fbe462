// Operators for sharding, collectives and the barrier. Files so named in `_lowering` lower them.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "aten/recorder.h"

namespace c10d {
namespace {

// DistributedDataParallel warns of a device that has no timer. Its phases are one program here, and
// the host's clock would time only their recording, so it is told that the times are unknown.
struct XlaTimer final : Timer {
  explicit XlaTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::DeviceType::PrivateUse1, XlaTimer)

}  // namespace
}  // namespace c10d

namespace xlaplugin {

TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  for (const char* text : {
           "constrain(Tensor(a!) self, int[] factors, str spec) -> ()",
           "barrier(Tensor[] tensors) -> Tensor[]",
           "collective(Tensor(a!) token, Tensor[] tensors, str kind, int ranks, int[] group, "
           "int[] peers) -> Tensor[]",
       }) {
    c10::FunctionSchema schema = torch::schema(text);
    std::string name = schema.name();
    m.def(std::move(schema));
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("xlaplugin::" + name).c_str(), "");
    m.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
    m.impl(name.c_str(), c10::DispatchKey::PrivateUse1,
           torch::CppFunction::makeFromBoxedFunctor(make_recorder(op)));
  }
}

}  // namespace xlaplugin
