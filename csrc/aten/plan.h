// What Python decides once, and the recorder then repeats without it.
#pragma once

#include <ATen/core/ivalue.h>

#include <bit>

#include "trace/cell.h"

namespace xlaplugin {

// How one operator's calls are keyed and run. The masks have one bit for each argument.
struct Policy {
  uint64_t slots = 0;      // Numbers here are scalars of the node, outside the graph key.
  uint64_t exact = 0;      // Slots whose very value decides a shape or an error.
  bool precision = false;  // The lowering depends on torch's float32 precision flags.
  bool pointwise = false;  // Eager refuses an output that partly overlaps an input.
  bool foreach = false;
  uint64_t writes = 0;      // The CPU kernel may change these, whether or not the schema says so.
  bool overwrites = false;  // It sets all of its first argument, and reads none of it.

  bool communicates = false;
  bool steps_parameters = false;  // It is a fused optimizer, which updates parameters in place.

  // How it runs where operators are interpreted.
  enum class Dispatch {
    kKernel,    // By ATen's CPU kernel, or by a substitute.
    kAlone,     // By a substitute, or else as a program of its own.
    kInAStep,   // The rest of its step is recorded with it, and compiled.
    kOnCopies,  // Always by the CPU fallback.
  } dispatch = Dispatch::kKernel;

  bool is_slot(size_t argument) const { return slots >> argument & 1; }
};

class Description;

// How the calls with one memo key are recorded. Operands are the xla tensors among the arguments,
// numbered in order.
struct Plan {
  enum class Route { kRecord, kFallback, kRewrite };

  struct Return {
    enum class Kind { kUndefined, kTensor, kList, kArgument, kInt } kind;
    int64_t value = 0;  // The list's length, the argument's index, or the int.
  };

  struct Write {
    int32_t operand;
    std::optional<Layout> resize;  // For an `out=` tensor of another shape.
  };

  Route route = Route::kRecord;
  std::string warning;            // Issued once the fallback has succeeded.
  std::shared_ptr<PyRef> kernel;  // The Python function of a rewrite.

  // The node's results are the `fresh` tensors, and then the new values of the `writes`.
  std::shared_ptr<const Signature> signature;
  // For a call with checks: a variant without them, and one with an extra result that says whether
  // one has failed.
  std::shared_ptr<const Signature> unchecked, flagged;
  bool raises_at_call = false;  // The call waits for its checks, as it does on CUDA.
  int64_t work_ns = 0;          // See aten/work.h.
  std::vector<int32_t> reads;
  std::vector<Layout> fresh;
  std::vector<Write> writes;
  std::vector<Return> returns;
  // For each of the kernel's `fresh_results`, whether `fresh` has it. The others are undefined.
  std::vector<bool> is_defined;
  bool random = false;  // The node takes a seed, after its other scalars.
  // The node has every operand that the CPU kernel might read, even those the lowering ignores.
  bool has_all_operands = false;
  std::shared_ptr<const Description> description;
};

// The number that an argument stands for, if it is one that can be a scalar of a node. A 0-dim CPU
// tensor can be one anywhere; a Python number only where the lowering allows.
std::optional<c10::Scalar> slot_value(const c10::IValue& argument, bool allowed);

// A Python number that torch wrapped in a tensor, or any other 0-dim CPU tensor.
inline bool is_cpu_scalar(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.dim() == 0;
}

// The arguments of one call, split into the memo key and what varies from call to call.
struct Arguments {
  Arguments(const void* op, c10::ArrayRef<c10::IValue> stack, const Policy& policy);

  Key key;
  c10::SmallVector<const at::Tensor*, 8> operands;  // Borrowed from the stack.
  Scalars scalars;
  std::optional<at::Generator> generator;

 private:
  void add(const c10::IValue& argument, bool slot, bool exact, bool in_list);
  void add_number(const c10::Scalar& number);
  void add_tensor(const at::Tensor& tensor);
};

}  // namespace xlaplugin
