// The one kernel behind nearly every ATen operator: it records a node, or dispatches eagerly.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "aten/description.h"

namespace xlaplugin {

class Recorder final : public c10::OperatorKernel {
 public:
  explicit Recorder(std::atomic<int64_t>& calls) : calls_(calls) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack);

  // Returns false, having done nothing, for a call that should be recorded.
  bool try_eagerly(const c10::OperatorHandle& op, torch::jit::Stack* stack);

 private:
  const Policy& policy(const c10::OperatorHandle& op);

  std::atomic<int64_t>& calls_;
  std::atomic<const Policy*> policy_{nullptr};
};

std::unique_ptr<Recorder> make_recorder(const c10::OperatorHandle& op);

// Makes the recorder the kernel of these operators, named as in "aten::add.Tensor".
void register_recorder(const std::vector<std::string>& names);

// Bounds a loop that never ends its step. Must not be called under the trace lock.
void cut_if_full();

// fallback.cpp
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

constexpr const char* kCudaAdvice =
    "The xla device cannot call CUDA or Triton kernels, even on a GPU. Use the library's plain "
    "PyTorch path (for attention, scaled_dot_product_attention), write the kernel in JAX or Pallas "
    "for call_jax, or give the operator a lowering with torch_xlaplugin.library.register_lowering.";

}  // namespace xlaplugin
