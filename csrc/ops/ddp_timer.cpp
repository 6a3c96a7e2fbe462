// DistributedDataParallel warns of a device that has no timer. Its phases are one program here, and
// the host's clock would time only their recording, so this timer says that the times are unknown.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace c10d {
namespace {

struct XlaTimer final : Timer {
  explicit XlaTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::DeviceType::PrivateUse1, XlaTimer)

}  // namespace
}  // namespace c10d
