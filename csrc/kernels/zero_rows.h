// A gradient has a row of zeros for each position that the loss does not depend on: padding, a
// token with no label, or all but the one that a classifier reads. Times finite numbers it adds
// nothing.
#pragma once

#include <ATen/core/Tensor.h>

namespace xlaplugin {

bool is_zero(const float* row, int64_t length);

// It may deny this of float32 numbers whose sum overflows.
bool are_finite(c10::ArrayRef<at::Tensor> tensors);

}  // namespace xlaplugin
