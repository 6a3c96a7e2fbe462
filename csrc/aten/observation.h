// Where operators come from, and what the debugging tools see of the recorder.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace xlaplugin {

// A site packs a line, a scope and whether the operator belongs to that line's backward pass.
// `_base/call_sites.py` numbers the lines and the scopes.
constexpr int kLineBits = 17;
constexpr int kScopeBits = 14;

// The site of the operator that this thread is recording. May take the GIL.
int32_t current_site();

// Makes `scope` this thread's, and returns the one that it replaces.
int32_t exchange_scope(int32_t scope);

struct Fallback {
  std::string name;
  int64_t start_ns;
  int64_t end_ns;
  uint64_t thread;  // As `threading.get_ident` gives it.
  int32_t site;
};

// Covers one CPU fallback. Costs a flag test unless fallbacks are being watched.
class FallbackSpan {
 public:
  explicit FallbackSpan(const std::string& name);
  FallbackSpan(const FallbackSpan&) = delete;
  ~FallbackSpan();

 private:
  bool watched_;
  Fallback fallback_{};
};

// Whether Python listens for events.
inline std::atomic<bool> is_watched = false;

// Counts the start and the end of each operator, so the count is odd while one is at work.
struct Activity {
  Activity() { count.fetch_add(1, std::memory_order_relaxed); }
  ~Activity() { count.fetch_add(1, std::memory_order_relaxed); }
  static inline std::atomic<int64_t> count = 0;
};

// The fallback that this thread is inside, or an empty string.
std::string current_fallback();

// The fallbacks that have ended since the last call.
std::vector<Fallback> take_fallbacks();

}  // namespace xlaplugin
