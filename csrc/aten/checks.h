// Errors that depend on values, such as an index out of range. Most are decided at the call.
#pragma once

#include "aten/description.h"

namespace xlaplugin {

enum class Checking {
  kNone,  // Every check holds, so the program needs none.
  kLate,  // The program checks, and a later read or wait raises.
  kNow,   // The program checks, and the call waits for it.
};

// Decides for a plan that has checks. Raises what eager raises if the operands are seen to be bad.
// Must not be called under the trace lock.
Checking decide_checks(const Plan& plan, const Arguments& arguments);

}  // namespace xlaplugin
