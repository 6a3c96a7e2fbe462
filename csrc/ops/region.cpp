// Operators that stand for a whole function: a torch.compile region, which
// `_lowering/higher_order/regions.py` lowers, and a JAX function, which
// `_lowering/higher_order/jax_kernels.py` does.
#include <torch/library.h>

#include "aten/recorder.h"

namespace xlaplugin {
namespace {

enum class Kind { kRegion, kJax };

// A template, so that each operator has a recorder of its own.
template <Kind>
void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  static Recorder& recorder = *make_recorder(op).release();
  recorder(op, keys, stack);
}

template <Kind kind>
void implement(torch::Library& library, const char* name) {
  library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.impl(name, c10::DispatchKey::PrivateUse1,
               torch::CppFunction::makeFromBoxedFunction<&record<kind>>());
}

}  // namespace

TORCH_LIBRARY(xlaplugin, m) {
  m.def("region(int id, Tensor[] tensors, int[] sizes) -> Tensor[]");
  implement<Kind::kRegion>(m, "region");
  m.def("call_jax(int id, Tensor[] tensors) -> Tensor[]");
  implement<Kind::kJax>(m, "call_jax");
}

}  // namespace xlaplugin
