// SplitMix64 (Steele, Lea and Flood, 2014), which gives seeds and dropout's masks.
#pragma once

#include <cstdint>
#include <utility>

namespace xlaplugin {

constexpr uint64_t kSplitMixStep = 0x9e3779b97f4a7c15ull;  // Between its states.

// Each round mixes in the state shifted right, and then multiplies.
constexpr std::pair<int, uint64_t> kSplitMixRounds[] = {{30, 0xbf58476d1ce4e5b9ull},
                                                        {27, 0x94d049bb133111ebull}};

// The output for a state, but for a last step that changes only its low 33 bits.
inline uint64_t scrambled(uint64_t state) {
#pragma GCC unroll 2
  for (auto [shift, factor] : kSplitMixRounds) state = (state ^ (state >> shift)) * factor;
  return state;
}

// Draws as `survivors` in `_lowering/ops/random.py` does.
struct DropoutMask {
  explicit DropoutMask(double p)
      : threshold(static_cast<uint32_t>(static_cast<float>(p) * 0x1p31f)) {}

  bool keeps(uint64_t seed, uint64_t index) const {
    return scrambled(seed + index * kSplitMixStep) >> 33 >= threshold;
  }

  uint32_t threshold;
};

}  // namespace xlaplugin
