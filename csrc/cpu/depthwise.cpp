// Convolutions in which each output channel reads one input channel, in float32.
//
// Channels are innermost, and come in whole vectors. oneDNN's kernel would reorder the weight and
// copy the result, and its gradients take several times as long as the arithmetic.
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <array>
#include <span>
#include <vector>

#include "cpu/lanes.h"

namespace xlaplugin {
namespace {

// As in `_lowering/platforms/cpu/convolution.py`.
enum Role { kInput, kWeight, kOutput };

// An index along one axis for each role: the input's element, times the weight's, adds to the
// output's.
using Contact = std::array<int64_t, 3>;

// All but those in the padding, in the order of the output's index. `window` has the two strides,
// paddings and dilations.
std::vector<Contact> contacts(const std::array<const at::Tensor*, 3>& tensors,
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

// The offsets of two factors along one axis.
struct Factors {
  int64_t left, right;
};
using Terms = std::span<const Factors>;

template <int kVectors>
XLA_INLINED void sum_block(float* target, const float* left, const float* right, Terms rows,
                           Terms columns, bool adds) {
  Lanes sums[kVectors] = {};
  for (Factors row : rows) {
    for (Factors column : columns) {
      const float *a = left + row.left + column.left, *b = right + row.right + column.right;
#pragma GCC unroll 6
      for (int i = 0; i < kVectors; ++i) sums[i] += lanes(a + i * kLanes) * lanes(b + i * kLanes);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kVectors; ++i) {
    lanes(target + i * kLanes) = adds ? lanes(target + i * kLanes) + sums[i] : sums[i];
  }
}

// Each position of one row of a result becomes, or grows by, the sum of its products.
XLA_VECTORISED void sum_row(float* target, const float* left, const float* right, Terms rows,
                            std::span<const std::vector<Factors>> positions, int64_t channels,
                            bool adds) {
  // Blocks of nearly equal width, since a narrow one would wait for its own additions.
  const int64_t width = at::ceil_div(channels / kLanes, at::ceil_div(channels, 6 * kLanes));
  for (int64_t first = 0; first < channels; first += width * kLanes) {
    const float *a = left + first, *b = right + first;
    float* sums = target + first;
    for (Terms columns : positions) {
      switch (std::min(width, (channels - first) / kLanes)) {
          // clang-format off
        case 1: sum_block<1>(sums, a, b, rows, columns, adds); break;
        case 2: sum_block<2>(sums, a, b, rows, columns, adds); break;
        case 3: sum_block<3>(sums, a, b, rows, columns, adds); break;
        case 4: sum_block<4>(sums, a, b, rows, columns, adds); break;
        case 5: sum_block<5>(sums, a, b, rows, columns, adds); break;
        default: sum_block<6>(sums, a, b, rows, columns, adds);
          // clang-format on
      }
      sums += channels;
    }
  }
}

// The convolution and both its gradients are the same products, summed into another of the three.
at::Tensor& contract(const at::Tensor& left, const at::Tensor& right, c10::IntArrayRef window,
                     int64_t role_of_out, at::Tensor& out) {
  TORCH_CHECK(0 <= role_of_out && role_of_out <= kOutput);
  const auto own = static_cast<Role>(role_of_out);
  const Role first = own == kInput ? kWeight : kInput, second = own == kOutput ? kWeight : kOutput;
  std::array<const at::Tensor*, 3> tensors;
  tensors[own] = &out, tensors[first] = &left, tensors[second] = &right;
  const int64_t channels = tensors[kInput]->size(1);
  TORCH_CHECK(channels % kLanes == 0 && out.stride(own == kWeight ? 0 : 1) == 1);

  // For each row, and for each column, of `out`.
  std::array<std::vector<std::vector<Factors>>, 2> terms;
  for (int axis : {0, 1}) {
    terms[axis].resize(out.size(2 + axis));
    for (const Contact& at : contacts(tensors, window, axis)) {
      terms[axis][at[own]].push_back(
          {at[first] * left.stride(2 + axis), at[second] * right.stride(2 + axis)});
    }
  }
  if (own == kWeight) out.zero_();
  for (int64_t item = 0; item < tensors[kInput]->size(0); ++item) {
    auto start = [&](Role role) {
      return tensors[role]->data_ptr<float>() + (role != kWeight) * item * tensors[role]->stride(0);
    };
    for (int64_t row = 0; row < out.size(2); ++row) {
      float* target = start(own) + row * out.stride(2);
      Terms rows = terms[0][row];
      if (own != kWeight) {
        sum_row(target, start(first), start(second), rows, terms[1], channels, false);
        continue;
      }
      // One row of the image at a time, which then stays in the cache for all the taps.
      for (const Factors& each : rows) {
        sum_row(target, start(first), start(second), {&each, 1}, terms[1], channels, true);
      }
    }
  }
  return out;
}

}  // namespace

// Only programs call this, with shapes that `_lowering/platforms/cpu/convolution.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def(
      "depthwise(Tensor left, Tensor right, int[] window, int role_of_out, *, Tensor(a!) out) -> "
      "Tensor(a!)",
      contract);
}

}  // namespace xlaplugin
