// Between planes that lie apart, and vectors with a lane for each plane.
#pragma once

#include <algorithm>

#include "kernels/lanes.h"

// GCC has the common name only from version 12.
#ifdef __clang__
#define XLA_SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define XLA_SHUFFLED(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

namespace xlaplugin {

XLA_INLINED void transpose(Lanes (&x)[kLanes]) {
  Lanes pairs[kLanes], fours[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = XLA_SHUFFLED(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = XLA_SHUFFLED(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    int from = i / 2 * 4 + i % 2;
    fours[2 * i] = XLA_SHUFFLED(pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    fours[2 * i + 1] = XLA_SHUFFLED(pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    x[i] = XLA_SHUFFLED(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    x[i + 4] = XLA_SHUFFLED(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// The even and the odd ones of 16 numbers.
XLA_INLINED void unzip(const float* numbers, Lanes& even, Lanes& odd) {
  Lanes a = lanes(numbers), b = lanes(numbers + kLanes);
  Lanes low = XLA_SHUFFLED(a, b, 0, 1, 2, 3, 8, 9, 10, 11);
  Lanes high = XLA_SHUFFLED(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
  even = XLA_SHUFFLED(low, high, 0, 2, 8, 10, 4, 6, 12, 14);
  odd = XLA_SHUFFLED(low, high, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Makes `length` vectors from the first 8 of `planes`. With fewer, the last fills the other lanes.
XLA_INLINED void interleave(const float* source, int64_t apart, int64_t planes, int64_t length,
                            float* vectors) {
  const float* from[kLanes];
#pragma GCC unroll 8
  for (int64_t i = 0; i < kLanes; ++i) from[i] = source + std::min(i, planes - 1) * apart;
  int64_t done = 0;
  for (; done + kLanes <= length; done += kLanes) {
    Lanes x[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) x[i] = lanes(from[i] + done);
    transpose(x);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) lanes(vectors + (done + i) * kLanes) = x[i];
  }
  for (int64_t i = done; i < length; ++i) {
    lanes(vectors + i * kLanes) = Lanes{from[0][i], from[1][i], from[2][i], from[3][i],
                                        from[4][i], from[5][i], from[6][i], from[7][i]};
  }
}

// The reverse. With fewer than 8 planes, the other lanes are dropped.
XLA_INLINED void deinterleave(const float* vectors, int64_t length, int64_t planes, int64_t apart,
                              float* target) {
  int64_t done = 0;
  for (; done + kLanes <= length; done += kLanes) {
    Lanes x[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) x[i] = lanes(vectors + (done + i) * kLanes);
    transpose(x);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) {
      if (i < planes) lanes(target + i * apart + done) = x[i];
    }
  }
  for (; done < length; ++done) {
    for (int64_t i = 0; i < std::min(planes, kLanes); ++i) {
      target[i * apart + done] = vectors[done * kLanes + i];
    }
  }
}

}  // namespace xlaplugin
