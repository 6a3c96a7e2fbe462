// Vectors of float32, for the kernels that we write ourselves.
#pragma once

#include <cstdint>

// `XLA_VECTORISED` compiles a second copy of a function for processors with wider vectors. What it
// calls has to be `XLA_INLINED` to get those instructions too.
#ifdef __x86_64__
#define XLA_VECTORISED [[gnu::target_clones("fma", "default")]]
#define XLA_VECTORISED_INTEGERS [[gnu::target_clones("avx2", "default")]]
#else
#define XLA_VECTORISED
#define XLA_VECTORISED_INTEGERS
#endif
#define XLA_INLINED [[gnu::always_inline]] inline

namespace xlaplugin {

// `auto` and templates would lose the alignment.
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int64_t kLanes = 8;

XLA_INLINED Lanes& lanes(float* first) { return *reinterpret_cast<Lanes*>(first); }
XLA_INLINED const Lanes& lanes(const float* first) {
  return *reinterpret_cast<const Lanes*>(first);
}

XLA_INLINED float sum_of(const Lanes& x) {
  Lanes half = x + Lanes{x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]};
  return (half[0] + half[2]) + (half[1] + half[3]);
}

}  // namespace xlaplugin
