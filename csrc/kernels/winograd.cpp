// Convolutions with a 3 by 3 window and a stride of 1, in float32, by Winograd's F(2x2, 3x3).
//
// Each tile of 2 by 2 results takes 16 products in place of 36. Inputs and weights are turned into
// 16 *terms* by sums and halvings. Each term is then one matrix product over the channels, and sums
// of those products are the results. The error is that of a plain sum over the window's largest
// values, so it is used only where the user has allowed lower precision.
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "kernels/interleaving.h"

namespace xlaplugin {
namespace {

constexpr int64_t kTerms = 16, kTaps = 9;
constexpr int64_t kPanel = 32;  // Output channels in one product.
constexpr int64_t kTilesInABlock = 48, kTilesInASum = 96;
constexpr int64_t kFiltersInAChunk = 1 << 15;  // Their terms take 2 MiB.

// A (batch, channels, height, width) tensor whose planes are dense.
struct Images {
  explicit Images(const at::Tensor& x)
      : data(static_cast<float*>(x.data_ptr())),
        channels(x.size(1)),
        height(x.size(2)),
        width(x.size(3)),
        image(x.stride(0)),
        plane(x.stride(1)) {}

  float* row(int64_t index, int64_t channel, int64_t y) const {
    return data + index * image + channel * plane + y * width;
  }

  float* data;
  int64_t channels, height, width, image, plane;
};

// A matrix for each term. They lie a cache line further apart than they need, or all 16 would
// compete for the same sets of the cache.
class Terms {
 public:
  Terms(int64_t rows, int64_t columns)
      : pitch(rounded_up(columns, kLanes)),
        apart(rounded_up(rows * pitch, 4 * kLanes) + 2 * kLanes),
        memory_(c10::GetCPUAllocator()->allocate(kTerms * apart * sizeof(float))) {}

  float* at(int64_t term, int64_t row, int64_t column) const {
    return static_cast<float*>(memory_.get()) + term * apart + row * pitch + column;
  }

  const int64_t pitch, apart;

 private:
  c10::DataPtr memory_;
};

// The rows of tiles of all images are numbered in one sequence. A block is some of them.
struct Tiling {
  Tiling(const at::Tensor& y, c10::IntArrayRef padding, int64_t tiles)
      : down((y.size(2) + 1) / 2),
        across((y.size(3) + 1) / 2),
        rows(y.size(0) * down),
        block(std::min(rows, (tiles + across - 1) / across)),
        top(padding[0]),
        left(padding[1]) {}

  const int64_t down, across, rows, block, top, left;
};

struct Block {
  int64_t begin, end;
};

// The part of a block that lies in one image.
struct Band {
  int64_t image, begin, end;
  int64_t tile;  // The number of its first one, in the block.
};

std::vector<Band> bands_of(const Tiling& tiling, Block block) {
  std::vector<Band> bands;
  for (int64_t row = block.begin, count; row < block.end; row += count) {
    int64_t begin = row % tiling.down;
    count = std::min(tiling.down - begin, block.end - row);
    bands.push_back({row / tiling.down, begin, begin + count, (row - block.begin) * tiling.across});
  }
  return bands;
}

// Each term has a row for a tile, and a column for a channel.
XLA_VECTORISED void input_terms(const Images x, const Tiling tiling, Block block,
                                const Terms& terms) {
  const int64_t line = kLanes * x.width, padded = kLanes * (2 * tiling.across + 2);
  const int64_t apart = terms.apart, pitch = terms.pitch;
  std::vector<float> memory((2 * std::min(tiling.block, tiling.down) + 3) * line + 4 * padded);
  float *sums = memory.data(), *zeros = sums + 4 * padded, *pixels = zeros + line;
  for (const Band& band : bands_of(tiling, block)) {
    int64_t first = std::max<int64_t>(2 * band.begin - tiling.top, 0);
    int64_t last = std::min(2 * band.end + 2 - tiling.top, x.height);
    for (int64_t channel = 0; channel < x.channels; channel += kLanes) {
      interleave(x.row(band.image, channel, first), x.plane, x.channels - channel,
                 (last - first) * x.width, pixels);
      float* target = terms.at(0, band.tile, channel);
      for (int64_t row = band.begin; row < band.end; ++row) {
        const float* d[4];
        for (int64_t i = 0, y = 2 * row - tiling.top; i < 4; ++i, ++y) {
          d[i] = y >= first && y < last ? pixels + (y - first) * line : zeros;
        }
        for (int64_t i = 0; i < line; i += kLanes) {
          Lanes a = lanes(d[0] + i), b = lanes(d[1] + i), c = lanes(d[2] + i), e = lanes(d[3] + i);
          float* sum = sums + kLanes * tiling.left + i;
          lanes(sum) = a - c, lanes(sum + padded) = b + c;
          lanes(sum + 2 * padded) = c - b, lanes(sum + 3 * padded) = e - b;
        }
        for (int64_t tile = 0; tile < tiling.across; ++tile, target += pitch) {
#pragma GCC unroll 4
          for (int64_t i = 0; i < 4; ++i) {
            const Lanes* sum = &lanes(sums + i * padded) + 2 * tile;
            Lanes a = sum[0], b = sum[1], c = sum[2], e = sum[3];
            float* term = target + 4 * i * apart;
            lanes(term) = a - c, lanes(term + apart) = b + c;
            lanes(term + 2 * apart) = c - b, lanes(term + 3 * apart) = e - b;
          }
        }
      }
    }
  }
}

// The terms of `count` output channels from `first`, with a row for each input channel. `mirrored`
// is for a transposed convolution. Gives how many of the weights are 0.
XLA_VECTORISED float weight_terms(const Images weight, int64_t inputs, bool mirrored, int64_t first,
                                  int64_t count, const Terms& terms) {
  const int64_t to_input = mirrored ? weight.image : weight.plane, apart = terms.apart;
  const int64_t to_output = mirrored ? weight.plane : weight.image;
  Lanes zeros{};
  for (int64_t input = 0; input < inputs; ++input) {
    for (int64_t output = 0; output < count; output += kLanes) {
      Lanes taps[kTaps], columns[4][3];
      interleave(weight.data + input * to_input + (first + output) * to_output, to_output,
                 count - output, kTaps, reinterpret_cast<float*>(taps));
#pragma GCC unroll 3
      for (int i = 0; i < 3; ++i) {
        Lanes a = taps[mirrored ? 8 - i : i], b = taps[mirrored ? 5 - i : 3 + i],
              c = taps[mirrored ? 2 - i : 6 + i];
        zeros += (a == 0 ? 1.f : 0.f) + (b == 0 ? 1.f : 0.f) + (c == 0 ? 1.f : 0.f);
        columns[0][i] = a, columns[1][i] = (a + c + b) * 0.5f;
        columns[2][i] = (a + c - b) * 0.5f, columns[3][i] = c;
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        Lanes a = columns[i][0], b = columns[i][1], c = columns[i][2];
        float* term = terms.at(4 * i, input, output);
        lanes(term) = a, lanes(term + apart) = (a + c + b) * 0.5f;
        lanes(term + 2 * apart) = (a + c - b) * 0.5f, lanes(term + 3 * apart) = c;
      }
    }
  }
  return sum_of(zeros);
}

// Writes `count` channels from `first`. Gives whether all is finite.
XLA_VECTORISED bool sum_results(const Terms& products, const Tiling tiling, Block block,
                                const Images y, int64_t first, int64_t count) {
  const int64_t line = kLanes * y.width, apart = products.apart, pitch = products.pitch;
  std::vector<float> pixels(2 * std::min(tiling.block, tiling.down) * line);
  Lanes zero{};
  for (const Band& band : bands_of(tiling, block)) {
    for (int64_t channel = 0; channel < count; channel += kLanes) {
      const float* source = products.at(0, band.tile, channel);
      for (int64_t row = 0; row < band.end - band.begin; ++row) {
        float* pixel = pixels.data() + 2 * row * line;
        for (int64_t x = 0; x < y.width; x += 2, source += pitch, pixel += 2 * kLanes) {
          Lanes left[4], right[4];
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            const float* term = source + 4 * i * apart;
            left[i] = lanes(term) + lanes(term + apart) + lanes(term + 2 * apart);
            right[i] = lanes(term + apart) - lanes(term + 2 * apart) + lanes(term + 3 * apart);
          }
          Lanes a = left[0] + left[1] + left[2], b = left[1] - left[2] + left[3];
          Lanes c = right[0] + right[1] + right[2], d = right[1] - right[2] + right[3];
          zero += (a + b + c + d) * 0.f;
          lanes(pixel) = a, lanes(pixel + line) = b;
          if (x + 1 < y.width) lanes(pixel + kLanes) = c, lanes(pixel + line + kLanes) = d;
        }
      }
      int64_t height = std::min(2 * band.end, y.height) - 2 * band.begin;
      deinterleave(pixels.data(), height * y.width, count - channel, y.plane,
                   y.row(band.image, first + channel, 2 * band.begin));
    }
  }
  return sum_of(zero) == 0;
}

// Each term has a row for each of `count` channels from `first`, and a column for a tile.
XLA_VECTORISED void gradient_terms(const Images grad, const Tiling tiling, Block block,
                                   int64_t first, int64_t count, const Terms& terms) {
  const int64_t tiles = (block.end - block.begin) * tiling.across, apart = terms.apart;
  std::vector<float> memory(4 * terms.pitch);
  float *upper = memory.data(), *lower = upper + 2 * terms.pitch;
  const std::vector<Band> bands = bands_of(tiling, block);
  for (int64_t channel = 0; channel < count; ++channel) {
    for (const Band& band : bands) {
      for (int64_t y = 2 * band.begin; y < std::min(2 * band.end, grad.height); ++y) {
        float* target =
            (y % 2 ? lower : upper) + 2 * (band.tile + (y / 2 - band.begin) * tiling.across);
        std::copy_n(grad.row(band.image, first + channel, y), grad.width, target);
      }
    }
    for (int64_t tile = 0; tile < tiles; tile += kLanes) {
      Lanes a, b, c, d;
      unzip(upper + 2 * tile, a, b);
      unzip(lower + 2 * tile, c, d);
      const Lanes left[] = {a, a + c, a - c, c}, right[] = {b, b + d, b - d, d};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        float* term = terms.at(4 * i, channel, tile);
        lanes(term) = left[i], lanes(term + apart) = left[i] + right[i];
        lanes(term + 2 * apart) = left[i] - right[i], lanes(term + 3 * apart) = right[i];
      }
    }
  }
}

// Writes the filters of `count` output channels from `first`. Gives whether all is finite.
XLA_VECTORISED bool sum_filters(const Terms& products, const Images weight, int64_t first,
                                int64_t count) {
  const int64_t apart = products.apart;
  Lanes zero{};
  for (int64_t output = 0; output < count; ++output) {
    for (int64_t input = 0; input < weight.channels; input += kLanes) {
      Lanes rows[4][3], taps[kTaps];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const float* term = products.at(4 * i, output, input);
        Lanes b = lanes(term + apart) * 0.5f, c = lanes(term + 2 * apart) * 0.5f;
        rows[i][0] = lanes(term) + (b + c), rows[i][1] = b - c;
        rows[i][2] = lanes(term + 3 * apart) + (b + c);
      }
#pragma GCC unroll 3
      for (int i = 0; i < 3; ++i) {
        Lanes b = rows[1][i] * 0.5f, c = rows[2][i] * 0.5f;
        taps[i] = rows[0][i] + (b + c), taps[3 + i] = b - c, taps[6 + i] = rows[3][i] + (b + c);
      }
#pragma GCC unroll 9
      for (const Lanes& tap : taps) zero += tap * 0.f;
      deinterleave(reinterpret_cast<float*>(taps), kTaps, weight.channels - input, weight.plane,
                   weight.row(first + output, input, 0));
    }
  }
  return sum_of(zero) == 0;
}

// Over whole lanes, so that those past the last channel hold copies of it, and no stale bits.
void multiply_terms(const Terms& a, const Terms& b, const Terms& sums, int64_t rows, int64_t inner,
                    int64_t columns, bool adds) {
  for (int64_t term = 0; term < kTerms; ++term) {
    at::native::cpublas::brgemm(rows, rounded_up(columns, kLanes), inner, a.pitch, b.pitch,
                                sums.pitch, adds, a.at(term, 0, 0), b.at(term, 0, 0),
                                sums.at(term, 0, 0));
  }
}

int64_t outputs_in_a_chunk(int64_t inputs, int64_t outputs) {
  return std::min(outputs, rounded_up(std::max<int64_t>(kFiltersInAChunk / inputs, 1), kPanel));
}

// Gives false if the result is not to be trusted. Sums of terms turn infinities into NaN, and may
// overflow. And a weight of 0 may be a mask, through which not even rounding errors may pass.
bool convolve(const at::Tensor& x, const at::Tensor& weight, c10::IntArrayRef padding,
              bool mirrored, const at::Tensor& y) {
  const Tiling tiling(y, padding, kTilesInABlock);
  const int64_t inputs = x.size(1), outputs = y.size(1),
                chunk = outputs_in_a_chunk(inputs, outputs);
  const int64_t tiles = tiling.block * tiling.across, panel = std::min(kPanel, outputs);
  const Terms of_x(tiles, inputs), products(tiles, panel);
  std::vector<Terms> panels;
  for (int64_t i = 0; i < chunk; i += panel) panels.emplace_back(inputs, panel);
  for (int64_t begin = 0; begin < outputs; begin += chunk) {
    const int64_t end = std::min(begin + chunk, outputs);
    for (int64_t first = begin; first < end; first += panel) {
      int64_t count = std::min(panel, end - first);
      float zeros = weight_terms(Images(weight), inputs, mirrored, first, count,
                                 panels[(first - begin) / panel]);
      if (zeros > 0) return false;
    }
    for (int64_t row = 0; row < tiling.rows; row += tiling.block) {
      Block block{row, std::min(row + tiling.block, tiling.rows)};
      if (begin == 0 || tiling.block < tiling.rows) input_terms(Images(x), tiling, block, of_x);
      for (int64_t first = begin; first < end; first += panel) {
        int64_t count = std::min(panel, end - first);
        multiply_terms(of_x, panels[(first - begin) / panel], products,
                       (block.end - row) * tiling.across, inputs, count, false);
        if (!sum_results(products, tiling, block, Images(y), first, count)) return false;
      }
    }
  }
  return true;
}

at::Tensor& winograd(const at::Tensor& x, const at::Tensor& weight, c10::IntArrayRef padding,
                     bool transposed, at::Tensor& y) {
  const int64_t opposite[] = {2 - padding[0], 2 - padding[1]};
  if (convolve(x, weight, transposed ? opposite : padding, transposed, y)) return y;
  return y.copy_(at::convolution(x, weight, {}, {1, 1}, padding, {1, 1}, transposed, {0, 0}, 1));
}

at::Tensor& winograd_weight_grad(const at::Tensor& grad, const at::Tensor& x,
                                 c10::IntArrayRef padding, at::Tensor& out) {
  const Tiling tiling(grad, padding, kTilesInASum);
  const int64_t inputs = x.size(1), outputs = grad.size(1), tiles = tiling.block * tiling.across;
  const int64_t chunk = outputs_in_a_chunk(inputs, outputs);
  const Terms of_x(tiles, inputs), of_grad(chunk, tiles), products(chunk, inputs);
  for (int64_t first = 0; first < outputs; first += chunk) {
    int64_t count = std::min(chunk, outputs - first);
    for (int64_t row = 0; row < tiling.rows; row += tiling.block) {
      Block block{row, std::min(row + tiling.block, tiling.rows)};
      if (first == 0 || tiling.block < tiling.rows) input_terms(Images(x), tiling, block, of_x);
      gradient_terms(Images(grad), tiling, block, first, count, of_grad);
      multiply_terms(of_grad, of_x, products, count, (block.end - row) * tiling.across, inputs,
                     row > 0);
    }
    if (sum_filters(products, Images(out), first, count)) continue;
    return out.copy_(std::get<1>(at::convolution_backward(grad, x, out, {}, {1, 1}, padding, {1, 1},
                                                          false, {0, 0}, 1, {false, true, false})));
  }
  return out;
}

}  // namespace

// Only programs call them, with the shapes that `platforms/cpu/convolution.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def(
      "winograd(Tensor x, Tensor weight, int[] padding, bool transposed, *, Tensor(a!) out) -> "
      "Tensor(a!)",
      winograd);
  m.def(
      "winograd_weight_grad(Tensor grad, Tensor x, int[] padding, *, Tensor(a!) out) -> Tensor(a!)",
      winograd_weight_grad);
}

}  // namespace xlaplugin
