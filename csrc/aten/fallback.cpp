// Runs an operator that has no lowering on CPU copies of its arguments.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/Synchronized.h>
#include <torch/library.h>

#include "aten/observation.h"
#include "aten/recorder.h"
#include "aten/statistics.h"
#include "aten/tensors.h"
#include "aten/untraced.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

// Applies `convert` to the tensor in `value`, or to each tensor of a list.
template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  return map_items(value, [&](const c10::IValue& item) {
    return item.isTensor() ? c10::IValue(convert(item.toTensor())) : item;
  });
}

bool is_generator(const c10::Argument& argument) {
  auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() ==
         c10::TypeKind::GeneratorType;
}

void refuse(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.operator_name(), ": the xla device has no quantized or ",
      "strided nested tensors. Keep this tensor on the CPU, dequantize() it, or use ",
      "layout=torch.jagged.");
}

void record_foreign(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  using Recorders = std::unordered_map<c10::OperatorName, std::unique_ptr<Recorder>>;
  static auto& recorders = *new c10::Synchronized<Recorders>;
  Recorder* recorder = recorders.withLock([&](Recorders& all) {
    auto& found = all[op.operator_name()];
    if (!found) found = make_recorder(op);
    return found.get();
  });
  (*recorder)(op, keys, stack);
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(!is_tracing(), schema.name(), " has no lowering");
  using enum c10::DispatchKey;
  auto has_kernel = [&](c10::DispatchKey key) { return op.hasComputedKernelForDispatchKey(key); };
  if (!has_kernel(CPU) && !has_kernel(SparseCPU) && !has_kernel(SparseCsrCPU)) {
    TORCH_CHECK_NOT_IMPLEMENTED(!has_kernel(CUDA), op.operator_name(), " has only a CUDA kernel. ",
                                kCudaAdvice, " With a CPU kernel, it would run on the host.");
    TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                                " has neither an xla lowering nor a CPU kernel");
  }
  ++counter(schema.name());
  FallbackSpan span(schema.name());
  Untraced no_tracer;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  // Each tensor is copied once, so that the kernel still sees when two arguments are the same.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> copies;
  auto copy_of = [&](const at::Tensor& tensor) {
    if (!is_xla(tensor)) return tensor;
    at::Tensor& copy = copies[tensor.unsafeGetTensorImpl()];
    if (copy.defined()) return copy;
    return copy = tensor.layout() == c10::kStrided ? view_on_host(tensor).clone() : tensor.cpu();
  };
  torch::jit::Stack on_cpu;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (argument.isDevice() && argument.toDevice().type() == kXla) {
      on_cpu.emplace_back(c10::Device(c10::kCPU));
    } else if (is_generator(schema.arguments()[i])) {
      on_cpu.emplace_back(
          at::detail::createCPUGenerator(draw_seed(argument.toOptional<at::Generator>())));
    } else {
      on_cpu.push_back(map_tensors(argument, copy_of));
    }
  }
  op.callBoxed(on_cpu);

  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (!alias || !alias->isWrite()) continue;
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!is_xla(tensor)) return tensor;
      at::Tensor copy = copy_of(tensor);
      if (copy.layout() != c10::kStrided) {
        at::Tensor moved = copy.to(xla_device());
        return tensor.resize_as_sparse_(moved).copy_(moved);
      }
      if (copy.sizes() != tensor.sizes()) resize(tensor, copy.sizes(), copy.strides());
      return tensor.copy_(copy);
    });
  }
  for (size_t i = 0; i < on_cpu.size(); ++i) {
    if (auto aliased = aliased_argument(schema, i)) {
      TORCH_CHECK_NOT_IMPLEMENTED(schema.returns()[i].alias_info()->isWrite(), op.operator_name(),
                                  " returns a view, which the CPU fallback cannot provide");
      stack->push_back(arguments[*aliased]);
    } else {
      stack->push_back(map_tensors(on_cpu[i], [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (tensor.is_quantized() || tensor.is_nested() || tensor.is_mkldnn()) refuse(op, stack);
        return tensor.to(xla_device());
      }));
    }
  }
}

#define XLA_FALLBACK(key, kernel)                                     \
  TORCH_LIBRARY_IMPL(_, key, m) {                                     \
    m.fallback(torch::CppFunction::makeFromBoxedFunction<&kernel>()); \
  }

// Only other libraries' operators get here, since each of ATen's has a recorder registered.
XLA_FALLBACK(PrivateUse1, record_foreign)

// `_torch/sparse.py` has the sparse operators that stay on the device.
XLA_FALLBACK(SparsePrivateUse1, run_on_cpu)
XLA_FALLBACK(SparseCsrPrivateUse1, run_on_cpu)
XLA_FALLBACK(QuantizedPrivateUse1, refuse)
XLA_FALLBACK(NestedTensorPrivateUse1, refuse)

}  // namespace xlaplugin
