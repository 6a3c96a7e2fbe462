// SplitMix64 (Steele, Lea and Flood, 2014), which gives seeds and dropout's masks.
#pragma once

#include <cstdint>
#include <utility>

namespace xlaplugin {

constexpr uint64_t kSplitMixStep = 0x9e3779b97f4a7c15ull;  // Between its states.

// Each round mixes in the state shifted right, and then multiplies.
constexpr std::pair<int, uint64_t> kSplitMixRounds[] = {{30, 0xbf58476d1ce4e5b9ull},
                                                        {27, 0x94d049bb133111ebull}};

// Turns a state, or a vector of them, into its output, but for a last step on the low 33 bits.
template <typename States>
[[gnu::always_inline]] inline void scramble(States& state) {
#pragma GCC unroll 2
  for (auto [shift, factor] : kSplitMixRounds) state = (state ^ (state >> shift)) * factor;
}

// Draws as `survivors` in `_lowering/ops/random.py` does.
struct DropoutMask {
  explicit DropoutMask(double p)
      : threshold(static_cast<uint32_t>(static_cast<float>(p) * 0x1p31f)) {}

  bool keeps(uint64_t seed, uint64_t index) const {
    scramble(seed += index * kSplitMixStep);
    return seed >> 33 >= threshold;
  }

  uint32_t threshold;
};

}  // namespace xlaplugin
