// Hides the operators that one of our kernels calls from `torch.jit.trace`.
#pragma once

#include <memory>

namespace torch::jit::tracer {
struct TracingState;
}

namespace xlaplugin {

// Whether the tracer has looked through the running operator, and waits for those that it calls.
bool is_traced();

// The tracer stays on below an operator that it looks through, such as `convolution`. It would take
// our copies for constants, and give Python tensors in place of sizes.
class Untraced {
 public:
  Untraced();
  Untraced(const Untraced&) = delete;
  ~Untraced();

 private:
  std::shared_ptr<torch::jit::tracer::TracingState> state_;
};

}  // namespace xlaplugin
