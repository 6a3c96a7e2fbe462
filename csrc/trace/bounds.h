// What is known about the values of an integer tensor without running anything. With that, most
// index checks are decided at the call. `_lowering/ir/bounds.py` derives the rule of each call.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <vector>

namespace xlaplugin {

// Every element is `low`, `high`, or lies from `second` to `penultimate`. The two gaps keep an
// ignored label, such as -100 or 255, apart from the real ones.
struct Bounds {
  static Bounds between(int64_t low, int64_t high);

  bool is_known() const { return low > INT64_MIN && high < INT64_MAX; }

  int64_t low = INT64_MIN, second = INT64_MIN, penultimate = INT64_MAX, high = INT64_MAX;
};

// A short program on bounds, in which instruction i gives register i.
struct BoundsRule {
  enum class Op : int64_t {  // As `Op` in `_lowering/ir/bounds.py`.
    kOperand,
    kScalar,
    kConstant,
    kUnion,
    kAdd,
    kMultiply,
    kMinimum,
    kMaximum,
    kQuotient,
    kFit,
    kWithout,
    kIsOutside,
    kHasZero,
  };

  struct Instruction {
    Op op;
    int64_t a, b;  // Registers, except in the first three ops. kScalar: `b` is 1 for a float.
  };

  struct Check {
    int32_t failed;  // The register that says whether it fails: 0, 1, or either if that is unknown.
    bool is_direct;  // It tests elements of these operands as they are, with no arithmetic.
    std::vector<int32_t> operands;
  };

  // Computes the registers from the bounds of a node's operands and from its scalars.
  c10::SmallVector<Bounds, 16> run(c10::ArrayRef<Bounds> operands,
                                   c10::ArrayRef<int64_t> scalars) const;

  std::vector<Instruction> instructions;
  std::vector<int32_t> operands;  // The operands that the instructions read.
  std::vector<int32_t> results;   // The register of each result, or -1. Empty if all would be -1.
  std::vector<Check> checks;
};

struct Node;
struct Value;

// The exact bounds of dense elements in the host's memory.
Bounds measured(c10::ScalarType dtype, const void* data, size_t nbytes);

// Data is measured on the first call, so call this before dropping its host copy. This and the next
// two functions need the trace lock if other threads can see the value.
Bounds bounds_of(const Value& value);
void set_bounds(const Value& value, const Bounds& bounds);

// Gives a new node the bounds of its results.
void derive_bounds(Node& node);

}  // namespace xlaplugin
