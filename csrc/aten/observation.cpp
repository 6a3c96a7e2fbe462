#include "aten/observation.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <mutex>

#include "aten/host.h"
#include "aten/statistics.h"

namespace xlaplugin {
namespace {

constexpr int32_t kBackward = INT32_MIN;

// The site at which each of a thread's latest autograd nodes was made, by sequence number.
class ForwardSites {
 public:
  // Views make nodes and record nothing, so they get the site of the next operator.
  void fill(int32_t site) {
    uint64_t end = at::sequence_number::peek();
    if (end == end_) return;
    sites_.resize(kSize);
    for (uint64_t n = end - std::min(end - end_, kSize); n < end; ++n) sites_[n % kSize] = site;
    end_ = end;
  }

  int32_t of(const torch::autograd::Node& node) const {
    uint64_t n = node.sequence_nr();
    bool ours = node.thread_id() == at::RecordFunction::currentThreadId();
    return ours && n < end_ && end_ - n <= kSize ? sites_[n % kSize] : 0;
  }

 private:
  static constexpr uint64_t kSize = 1 << 16;
  std::vector<int32_t> sites_;
  uint64_t end_ = 0;
};

thread_local ForwardSites forward_sites;
thread_local int32_t scope = 0;
thread_local const Fallback* running_fallback = nullptr;

std::mutex fallbacks_mutex;
auto& finished = *new std::vector<Fallback>;

int32_t site_in_backward(const torch::autograd::Node& node) {
  // With gradients on, this may be a checkpointed forward, which has lines of its own.
  if (c10::GradMode::is_enabled()) {
    if (int32_t line = host::line(/*within_backward=*/true)) return line | scope << kLineBits;
  }
  int32_t forward = forward_sites.of(node);
  return kBackward | (forward ? forward : host::line(false) | scope << kLineBits);
}

}  // namespace

int32_t current_site() {
  auto node = torch::autograd::get_current_node();
  int32_t site = node ? site_in_backward(*node) : host::line(false) | scope << kLineBits;
  forward_sites.fill(site);
  return site;
}

int32_t exchange_scope(int32_t next) { return std::exchange(scope, next); }

FallbackSpan::FallbackSpan(const std::string& name) : watched_(is_watched && !running_fallback) {
  if (!watched_) return;
  fallback_ = {name, now_ns(), 0, static_cast<uint64_t>(pthread_self()), current_site()};
  running_fallback = &fallback_;
}

FallbackSpan::~FallbackSpan() {
  if (!watched_) return;
  running_fallback = nullptr;
  fallback_.end_ns = now_ns();
  std::lock_guard lock(fallbacks_mutex);
  if (is_watched) finished.push_back(std::move(fallback_));
}

std::string current_fallback() { return running_fallback ? running_fallback->name : ""; }

std::vector<Fallback> take_fallbacks() {
  std::lock_guard lock(fallbacks_mutex);
  return std::exchange(finished, {});
}

}  // namespace xlaplugin
