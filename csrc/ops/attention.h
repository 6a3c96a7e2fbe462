// What the choice of attention has to know about the platform.
#pragma once

#include <atomic>

namespace xlaplugin {

// Set on an accelerator. On the CPU eager decomposes attention with dropout, and programs may count
// on the second derivative that it then has.
inline std::atomic<bool> fuses_attention_dropout{false};

}  // namespace xlaplugin
