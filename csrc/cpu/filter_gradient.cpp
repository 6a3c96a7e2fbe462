// The gradient of a convolution's weight, as matmuls with the unfolded input (im2col). oneDNN's
// kernel takes twice as long as the arithmetic, where it has only AVX2.
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "cpu/windows.h"

namespace xlaplugin {
namespace {

// The unfolded rows stay in the cache, and are enough for a matmul to run at its full speed.
constexpr int64_t kUnfoldedBytes = 1 << 18, kMinPositions = 256;

// The channels of `x` and `grad` are innermost.
at::Tensor filter_gradient(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight,
                           c10::IntArrayRef window) {
  const int64_t height = grad.size(2), width = grad.size(3), lines = grad.size(0) * height;
  const int64_t pixel = x.size(1) * x.itemsize(), patch = pixel * weight.size(2) * weight.size(3);
  const int64_t at_once =
      std::clamp<int64_t>(std::max(kUnfoldedBytes / patch, kMinPositions) / width, 1, lines);
  const at::Tensor grads = grad.permute({0, 2, 3, 1}).reshape({-1, grad.size(1)});
  at::Tensor sums =
      at::zeros({grad.size(1), weight.size(2), weight.size(3), x.size(1)}, x.options());
  at::Tensor unfolded = at::zeros({at_once * width, sums[0].numel()}, x.options());

  // Neighbouring taps of a row are one copy.
  struct Run {
    int64_t from, to, bytes;
  };
  std::vector<Run> runs;
  for (const Contact& at : contacts({&x, &weight, &grad}, window, 1)) {
    Run next{at[kInput] * pixel, at[kOutput] * patch + at[kWeight] * pixel, pixel};
    Run* last = runs.empty() ? nullptr : &runs.back();
    if (last && last->from + last->bytes == next.from && last->to + last->bytes == next.to) {
      last->bytes += pixel;
    } else {
      runs.push_back(next);
    }
  }
  std::vector<int64_t> sources(height * weight.size(2), -1);  // A row of `x`, or the padding.
  for (const Contact& at : contacts({&x, &weight, &grad}, window, 0)) {
    sources[at[kOutput] * weight.size(2) + at[kWeight]] = at[kInput];
  }

  TORCH_CHECK(x.permute({0, 2, 3, 1}).is_contiguous());
  for (int64_t first = 0; first < lines; first += at_once) {
    const int64_t count = std::min(at_once, lines - first);
    for (int64_t line = first; line < first + count; ++line) {
      for (int64_t tap = 0; tap < weight.size(2); ++tap) {
        const int64_t row = sources[line % height * weight.size(2) + tap];
        const char* from =
            static_cast<const char*>(x.const_data_ptr()) +
            (line / height * x.size(2) + std::max<int64_t>(row, 0)) * x.size(3) * pixel;
        char* to = static_cast<char*>(unfolded.data_ptr()) + (line - first) * width * patch +
                   tap * weight.size(3) * pixel;
        for (const Run& run : runs) {
          row < 0 ? std::memset(to + run.to, 0, run.bytes)
                  : std::memcpy(to + run.to, from + run.from, run.bytes);
        }
      }
    }
    sums.flatten(1).addmm_(grads.narrow(0, first * width, count * width).t(),
                           unfolded.narrow(0, 0, count * width));
  }
  return sums.permute({0, 3, 1, 2});
}

}  // namespace

// Only programs call this, with shapes that `_lowering/platforms/cpu/convolution.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def("filter_gradient(Tensor grad, Tensor x, Tensor weight, int[] window) -> Tensor",
        filter_gradient);
}

}  // namespace xlaplugin
