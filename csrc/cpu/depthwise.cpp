// Convolutions in which each output channel reads one input channel, in float32.
//
// oneDNN would reorder the channels of every operand and result, which takes longer than the
// arithmetic. Here a plane is copied into a padded buffer, with a part for each remainder of the
// strides. Each tap of the window is then one fixed offset in that buffer, whatever the row.
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <span>

#include "cpu/lanes.h"

namespace xlaplugin {
namespace {

constexpr int64_t kBlock = 4 * kLanes;

float* floats_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous() && tensor.dim() == 4);
  return tensor.data_ptr<float>();
}

struct Tap {
  int64_t offset, weight;
};

// target[i] is, or grows by, the sum over the taps of source[i + offset] * weights[weight].
XLA_VECTORISED void correlate(float* target, const float* source, int64_t length,
                              std::span<const Tap> taps, const float* weights, bool adds) {
  for (int64_t i = 0; i < length; i += kBlock) {
    Lanes* sums = reinterpret_cast<Lanes*>(target + i);
    Lanes a{}, b{}, c{}, d{};
    if (adds) a = sums[0], b = sums[1], c = sums[2], d = sums[3];
    for (auto [offset, weight] : taps) {
      const Lanes* terms = reinterpret_cast<const Lanes*>(source + i + offset);
      float w = weights[weight];
      a += terms[0] * w, b += terms[1] * w, c += terms[2] * w, d += terms[3] * w;
    }
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
  }
}

// Adds to each tap's lanes the products of `grad` with what the tap reads, where `mask` is not 0.
XLA_VECTORISED void multiply(float* sums, const float* grad, const float* mask, const float* source,
                             int64_t length, std::span<const Tap> taps) {
  const Lanes *left = reinterpret_cast<const Lanes*>(grad),
              *kept = reinterpret_cast<const Lanes*>(mask);
  for (auto [offset, weight] : taps) {
    const Lanes* right = reinterpret_cast<const Lanes*>(source + offset);
    Lanes a{}, b{}, zero{};
    for (int64_t i = 0; i < length / kLanes; i += 2) {
      a += kept[i] != 0 ? left[i] * right[i] : zero;
      b += kept[i + 1] != 0 ? left[i + 1] * right[i + 1] : zero;
    }
    reinterpret_cast<Lanes*>(sums)[weight] += a + b;
  }
}

class Planes {
 public:
  // `window` has the strides, the paddings and the dilations.
  Planes(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& y,
         c10::IntArrayRef window)
      : batch(x.size(0)),
        channels(x.size(1)),
        multiplier(y.size(1) / channels),
        input(x.size(2) * x.size(3)),
        output(y.size(2) * y.size(3)),
        parts(window[0] * window[1]),
        step_(window[1]),
        height_(y.size(2)),
        width_(y.size(3)),
        pitch_(width_ + (weight.size(3) - 1) * window[5] / step_) {
    int64_t rows = height_ + (weight.size(2) - 1) * window[4] / window[0];
    length = at::round_up(height_ * pitch_, kBlock);
    part = at::round_up(rows * pitch_, kBlock);
    auto offset_of = [&](int64_t row, int64_t column) {
      int64_t index = row % window[0] * step_ + column % step_;
      return index * part + row / window[0] * pitch_ + column / step_;
    };
    for (int64_t i = 0; i < weight.size(2) * weight.size(3); ++i) {
      taps.push_back(
          {offset_of(i / weight.size(3) * window[4], i % weight.size(3) * window[5]), i});
    }
    int64_t columns = std::min(x.size(3), pitch_ * step_ - window[3]);
    for (int64_t row = 0; row < std::min(x.size(2), rows * window[0] - window[2]); ++row) {
      for (int64_t first = 0; first < std::min(step_, columns); ++first) {
        runs_.push_back({row * x.size(3) + first, offset_of(row + window[2], first + window[3]),
                         at::ceil_div(columns - first, step_)});
      }
    }
  }

  // A buffer of `count` parts, with room for the taps of the last block.
  std::vector<float> buffer(int64_t count) const { return std::vector<float>((count + 2) * part); }

  void pad_input(const float* plane, float* padded) const {
    for (auto [from, to, count] : runs_) copy(plane + from, step_, padded + to, 1, count);
  }
  void unpad_input(const float* padded, float* plane) const {
    for (auto [to, from, count] : runs_) copy(padded + from, 1, plane + to, step_, count);
  }
  void pad_output(const float* plane, float* padded) const {
    for (int64_t row = 0; row < height_; ++row)
      copy(plane + row * width_, 1, padded + row * pitch_, 1, width_);
  }
  void unpad_output(const float* padded, float* plane) const {
    for (int64_t row = 0; row < height_; ++row)
      copy(padded + row * pitch_, 1, plane + row * width_, 1, width_);
  }

  const int64_t batch, channels, multiplier, input, output, parts;
  int64_t length, part;  // The sizes of a padded output, and of each part of a padded input.
  std::vector<Tap> taps;

 private:
  static void copy(const float* from, int64_t from_step, float* to, int64_t to_step,
                   int64_t count) {
    int64_t i = 0;
    if (from_step == to_step) {
      for (; i + 4 <= count; i += 4) std::memcpy(to + i, from + i, 4 * sizeof(float));
    }
    for (; i < count; ++i) to[i * to_step] = from[i * from_step];
  }

  const int64_t step_, height_, width_, pitch_;
  std::vector<std::array<int64_t, 3>> runs_;  // Where in a plane, where in the buffer, how many.
};

at::Tensor& depthwise(const at::Tensor& x, const at::Tensor& weight, c10::IntArrayRef window,
                      at::Tensor& y) {
  const Planes planes(x, weight, y, window);
  auto padded = planes.buffer(planes.parts), sums = planes.buffer(0);
  const float *source = floats_of(x), *weights = floats_of(weight);
  float* target = y.data_ptr<float>();
  for (int64_t plane = 0; plane < planes.batch * planes.channels; ++plane) {
    planes.pad_input(source + plane * planes.input, padded.data());
    const float* own = weights + plane % planes.channels * planes.multiplier * planes.taps.size();
    for (int64_t m = 0; m < planes.multiplier;
         ++m, own += planes.taps.size(), target += planes.output) {
      correlate(sums.data(), padded.data(), planes.length, planes.taps, own, false);
      planes.unpad_output(sums.data(), target);
    }
  }
  return y;
}

at::Tensor& depthwise_input_grad(const at::Tensor& grad, const at::Tensor& weight,
                                 c10::IntArrayRef window, at::Tensor& grad_x) {
  const Planes planes(grad_x.zero_(), weight, grad, window);
  std::vector<std::vector<Tap>> by_part(planes.parts);
  for (auto [offset, index] : planes.taps) {
    by_part[offset / planes.part].push_back({-(offset % planes.part), index});
  }
  auto sums = planes.buffer(planes.parts), room = planes.buffer(0);
  const float *source = floats_of(grad), *weights = floats_of(weight);
  float *padded = room.data() + planes.part, *target = grad_x.data_ptr<float>();
  for (int64_t plane = 0; plane < planes.batch * planes.channels; ++plane) {
    const float* own = weights + plane % planes.channels * planes.multiplier * planes.taps.size();
    for (int64_t m = 0; m < planes.multiplier;
         ++m, own += planes.taps.size(), source += planes.output) {
      planes.pad_output(source, padded);
      for (int64_t i = 0; i < planes.parts; ++i) {
        correlate(&sums[i * planes.part], padded, planes.part, by_part[i], own, m > 0);
      }
    }
    planes.unpad_input(sums.data(), target + plane * planes.input);
  }
  return grad_x;
}

at::Tensor depthwise_weight_grad(const at::Tensor& grad, const at::Tensor& x,
                                 const at::Tensor& weight, c10::IntArrayRef window) {
  const Planes planes(x, weight, grad, window);
  auto padded = planes.buffer(planes.parts), grad_y = planes.buffer(0), mask = planes.buffer(0);
  planes.pad_output(std::vector<float>(planes.output, 1).data(), mask.data());
  at::Tensor lanes = at::zeros({weight.numel(), kLanes}, weight.options());
  const float *source = floats_of(x), *grads = floats_of(grad);
  float* all = lanes.data_ptr<float>();
  const int64_t size = kLanes * std::ssize(planes.taps);
  for (int64_t plane = 0; plane < planes.batch * planes.channels; ++plane) {
    planes.pad_input(source + plane * planes.input, padded.data());
    float* sums = all + plane % planes.channels * planes.multiplier * size;
    for (int64_t m = 0; m < planes.multiplier; ++m, sums += size, grads += planes.output) {
      planes.pad_output(grads, grad_y.data());
      multiply(sums, grad_y.data(), mask.data(), padded.data(), planes.length, planes.taps);
    }
  }
  return lanes.sum(1).view(weight.sizes());
}

}  // namespace

// Only programs call these, with shapes that `_lowering/platforms/cpu/convolution.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def("depthwise(Tensor x, Tensor weight, int[] window, *, Tensor(a!) out) -> Tensor(a!)",
        depthwise);
  m.def(
      "depthwise_input_grad(Tensor grad, Tensor weight, int[] window, *, Tensor(a!) out) -> "
      "Tensor(a!)",
      depthwise_input_grad);
  m.def("depthwise_weight_grad(Tensor grad, Tensor x, Tensor weight, int[] window) -> Tensor",
        depthwise_weight_grad);
}

}  // namespace xlaplugin
