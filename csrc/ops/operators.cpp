// Our own operators, which the recorder handles as it does ATen's. `region` stands for a
// torch.compile region and `call_jax` for a JAX function; `_lowering/higher_order` lowers both.
// `_lowering/spmd` lowers `constrain` and `collective`, and `_lowering/ops` lowers `barrier`.
#include <torch/library.h>

#include "aten/recorder.h"

namespace xlaplugin {

TORCH_LIBRARY(xlaplugin, m) {
  for (const char* text : {
           "region(int id, Tensor[] tensors, int[] sizes) -> Tensor[]",
           "call_jax(int id, Tensor[] tensors) -> Tensor[]",
           "constrain(Tensor(a!) self, int[] factors, str spec) -> ()",
           "barrier(Tensor[] tensors) -> Tensor[]",
           "collective(Tensor(a!) token, Tensor[] tensors, str kind, int ranks, int[] group, "
           "int[] peers) -> Tensor[]",
       }) {
    std::string name = torch::schema(text).name();
    m.def(text);
    m.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
    register_recorder({"xlaplugin::" + name});
  }
}

}  // namespace xlaplugin
