// Which elements meet in a convolution of two dimensions.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace xlaplugin {

// As in `_lowering/platforms/cpu/convolution.py`.
enum Role { kInput, kWeight, kOutput };

// An index along one axis for each role: the input's element, times the weight's, adds to the
// output's.
using Contact = std::array<int64_t, 3>;

// All but those in the padding, in the order of the output's index. `window` has the two strides,
// paddings and dilations.
inline std::vector<Contact> contacts(const std::array<const at::Tensor*, 3>& tensors,
                                     c10::IntArrayRef window, int axis) {
  auto size = [&](Role role) { return tensors[role]->size(2 + axis); };
  std::vector<Contact> found;
  for (int64_t output = 0; output < size(kOutput); ++output) {
    for (int64_t tap = 0; tap < size(kWeight); ++tap) {
      int64_t input = output * window[axis] - window[2 + axis] + tap * window[4 + axis];
      if (0 <= input && input < size(kInput)) found.push_back({input, tap, output});
    }
  }
  return found;
}

}  // namespace xlaplugin
