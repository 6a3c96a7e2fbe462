// Depthwise convolutions of many small planes, with one output channel for each input channel. Rows
// too short to fill the vectors of depthwise.cpp are no matter here, since each lane is a channel.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <span>

#include "kernels/interleaving.h"

namespace xlaplugin {
namespace {

constexpr int64_t kPixelsAtOnce = 4;

// Eight channels of one image. All places count floats.
class Channels {
 public:
  // `window` has the strides, the paddings and the dilations.
  Channels(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& y,
           c10::IntArrayRef window)
      : batch(x.size(0)),
        count(x.size(1)),
        input(x.size(2) * x.size(3)),
        output(y.size(2) * y.size(3)),
        line_(kLanes * x.size(3)),
        pitch_(line_ + 2 * kLanes * window[3]),
        corner_(window[2] * pitch_ + kLanes * window[3]),
        flat_(kLanes * input) {
    for (int64_t i = 0; i < weight.size(2) * weight.size(3); ++i) {
      taps.push_back(i / weight.size(3) * window[4] * pitch_ +
                     i % weight.size(3) * window[5] * kLanes);
    }
    for (int64_t i = 0; i < output; ++i) {
      starts.push_back(i / y.size(3) * window[0] * pitch_ + i % y.size(3) * window[1] * kLanes);
    }
    starts.resize(rounded_up(output, kPixelsAtOnce));
    padded.resize((x.size(2) + 2 * window[2]) * pitch_);
    results.resize(kLanes * starts.size());
    weights.resize(kLanes * taps.size());
  }

  XLA_INLINED void take_input(const float* x, int64_t image, int64_t first) {
    interleave(x + (image * count + first) * input, input, count - first, input, flat_.data());
    copy_rows(flat_.data(), line_, padded.data() + corner_, pitch_);
  }
  XLA_INLINED void give_input(float* x, int64_t image, int64_t first) {
    copy_rows(padded.data() + corner_, pitch_, flat_.data(), line_);
    deinterleave(flat_.data(), input, count - first, input, x + (image * count + first) * input);
  }
  XLA_INLINED void take_results(const float* y, int64_t image, int64_t first) {
    interleave(y + (image * count + first) * output, output, count - first, output, results.data());
  }
  XLA_INLINED void give_results(float* y, int64_t image, int64_t first) {
    deinterleave(results.data(), output, count - first, output,
                 y + (image * count + first) * output);
  }
  XLA_INLINED void take_weights(const float* weight, int64_t first) {
    int64_t size = std::ssize(taps);
    interleave(weight + first * size, size, count - first, size, weights.data());
  }

  const int64_t batch, count, input, output;
  std::vector<int64_t> taps, starts;  // In `padded`: from a window's start, and of each window.
  std::vector<float> padded, results, weights;

 private:
  XLA_INLINED void copy_rows(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
    const int64_t line = line_, rows = kLanes * input / line;
    for (int64_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
      for (int64_t i = 0; i < line; i += kLanes) lanes(to + i) = lanes(from + i);
    }
  }

  const int64_t line_, pitch_, corner_;
  std::vector<float> flat_;
};

XLA_VECTORISED void slide(Channels part, const float* x, const float* weight, float* y) {
  const std::span<const int64_t> taps = part.taps, starts = part.starts;
  const float *padded = part.padded.data(), *weights = part.weights.data();
  float* results = part.results.data();
  for (int64_t first = 0; first < part.count; first += kLanes) {
    part.take_weights(weight, first);
    for (int64_t image = 0; image < part.batch; ++image) {
      part.take_input(x, image, first);
      for (size_t pixel = 0; pixel < starts.size(); pixel += kPixelsAtOnce) {
        Lanes sums[kPixelsAtOnce] = {};
        for (size_t tap = 0; tap < taps.size(); ++tap) {
#pragma GCC unroll 4
          for (int i = 0; i < kPixelsAtOnce; ++i) {
            sums[i] +=
                lanes(padded + starts[pixel + i] + taps[tap]) * lanes(weights + kLanes * tap);
          }
        }
#pragma GCC unroll 4
        for (int i = 0; i < kPixelsAtOnce; ++i) lanes(results + kLanes * (pixel + i)) = sums[i];
      }
      part.give_results(y, image, first);
    }
  }
}

XLA_VECTORISED void spread(Channels part, const float* grad, const float* weight, float* of_x) {
  const std::span<const int64_t> taps = part.taps, starts(part.starts.data(), part.output);
  const float *results = part.results.data(), *weights = part.weights.data();
  for (int64_t first = 0; first < part.count; first += kLanes) {
    part.take_weights(weight, first);
    for (int64_t image = 0; image < part.batch; ++image) {
      part.take_results(grad, image, first);
      std::ranges::fill(part.padded, 0.f);
      for (size_t tap = 0; tap < taps.size(); ++tap) {
        float* sums = part.padded.data() + taps[tap];
        const Lanes factor = lanes(weights + kLanes * tap), *term = &lanes(results);
#pragma GCC unroll 4
        for (int64_t start : starts) lanes(sums + start) += *term++ * factor;
      }
      part.give_input(of_x, image, first);
    }
  }
}

XLA_VECTORISED void gather(Channels part, const float* grad, const float* x, float* of_weight) {
  const std::span<const int64_t> taps = part.taps, starts(part.starts.data(), part.output);
  const float* results = part.results.data();
  const int64_t size = std::ssize(taps);
  for (int64_t first = 0; first < part.count; first += kLanes) {
    std::ranges::fill(part.weights, 0.f);
    for (int64_t image = 0; image < part.batch; ++image) {
      part.take_results(grad, image, first);
      part.take_input(x, image, first);
      for (int64_t tap = 0; tap < size; ++tap) {
        const float* source = part.padded.data() + taps[tap];
        Lanes sums[kPixelsAtOnce] = {};
        size_t pixel = 0;
        for (; pixel + kPixelsAtOnce <= starts.size(); pixel += kPixelsAtOnce) {
#pragma GCC unroll 4
          for (int i = 0; i < kPixelsAtOnce; ++i) {
            sums[i] += lanes(source + starts[pixel + i]) * lanes(results + kLanes * (pixel + i));
          }
        }
        for (; pixel < starts.size(); ++pixel) {
          sums[0] += lanes(source + starts[pixel]) * lanes(results + kLanes * pixel);
        }
        lanes(part.weights.data() + kLanes * tap) += (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
    deinterleave(part.weights.data(), size, part.count - first, size, of_weight + first * size);
  }
}

at::Tensor& channelwise(const at::Tensor& x, const at::Tensor& weight, c10::IntArrayRef window,
                        at::Tensor& y) {
  slide({x, weight, y, window}, floats_of(x), floats_of(weight), floats_of(y));
  return y;
}

at::Tensor& channelwise_input_grad(const at::Tensor& grad, const at::Tensor& weight,
                                   c10::IntArrayRef window, at::Tensor& of_x) {
  spread({of_x, weight, grad, window}, floats_of(grad), floats_of(weight), floats_of(of_x));
  return of_x;
}

at::Tensor channelwise_weight_grad(const at::Tensor& grad, const at::Tensor& x,
                                   const at::Tensor& weight, c10::IntArrayRef window) {
  at::Tensor total = weight.new_empty(weight.sizes());
  gather({x, weight, grad, window}, floats_of(grad), floats_of(x), floats_of(total));
  return total;
}

}  // namespace

// Only programs call them, in the place of those of depthwise.cpp.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def("channelwise(Tensor x, Tensor weight, int[] window, *, Tensor(a!) out) -> Tensor(a!)",
        channelwise);
  m.def(
      "channelwise_input_grad(Tensor grad, Tensor weight, int[] window, *, Tensor(a!) out) -> "
      "Tensor(a!)",
      channelwise_input_grad);
  m.def("channelwise_weight_grad(Tensor grad, Tensor x, Tensor weight, int[] window) -> Tensor",
        channelwise_weight_grad);
}

}  // namespace xlaplugin
