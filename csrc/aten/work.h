// How long ATen's kernel takes for a call, estimated from shapes alone. What gets compiled, and
// when, follows from this and never from a clock, so that a script gives the same bits every time.
#pragma once

#include "aten/description.h"

namespace xlaplugin {

// `results` has the layouts of the fresh results, in order.
int64_t estimated_ns(const Description& call, c10::ArrayRef<Layout> results);

}  // namespace xlaplugin
