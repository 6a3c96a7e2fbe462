// How long ATen's kernel takes for a call, estimated from shapes alone. What gets compiled, and
// when, follows from this and never from a clock, so that a script gives the same bits every time.
#pragma once

#include "aten/description.h"

namespace xlaplugin {

// `results` has the layouts of the fresh results, in order.
int64_t estimated_ns(const Description& call, c10::ArrayRef<Layout> results);

// How much of a call's estimated time a program for the same processor would save.
int64_t saved_ns(const Description& call, int64_t work_ns);

// The part of a node's work that grows with its sizes. A view counts as a copy that may be fused.
int64_t sized_work_ns(const Signature& node);

// Whether the host may run this call for an accelerator: about as quickly as it could start a
// program, and on operands that are cheap to move.
bool is_small(const Description& call, c10::ArrayRef<Layout> results);

// The same for a call that has not run. Must not be called under the trace lock.
bool is_likely_small(const Description& call);

}  // namespace xlaplugin
