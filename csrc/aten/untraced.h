// Hides the operators that one of our kernels calls from `torch.jit.trace`.
#pragma once

#include <memory>

// Declared here because their header is slow to compile.
namespace torch::jit::tracer {
struct TracingState;
const std::shared_ptr<TracingState>& getTracingState();
void setTracingState(std::shared_ptr<TracingState> state);
}  // namespace torch::jit::tracer

namespace xlaplugin {

// Whether `torch.jit.trace` is recording the operators that the running one calls.
inline bool is_jit_traced() { return torch::jit::tracer::getTracingState() != nullptr; }

// The tracer stays on inside an operator that it does not record whole, such as `convolution`. It
// would take our copies for constants, and give Python tensors in place of sizes.
class Untraced {
 public:
  Untraced() : state_(torch::jit::tracer::getTracingState()) {
    if (state_) torch::jit::tracer::setTracingState(nullptr);
  }
  Untraced(const Untraced&) = delete;
  ~Untraced() {
    if (state_) torch::jit::tracer::setTracingState(std::move(state_));
  }

 private:
  std::shared_ptr<torch::jit::tracer::TracingState> state_;
};

}  // namespace xlaplugin
