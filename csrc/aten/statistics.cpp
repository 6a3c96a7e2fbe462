#include "aten/statistics.h"

#include <chrono>
#include <mutex>

namespace xlaplugin {
namespace {

constexpr int64_t kMaxSamples = 1024;

std::mutex mutex;
auto& counters = *new std::map<std::string, std::atomic<int64_t>>;
auto& metrics = *new std::map<std::string, Metric>;

}  // namespace

std::atomic<int64_t>& counter(const std::string& name) {
  std::lock_guard lock(mutex);
  return counters[name];
}

std::map<std::string, int64_t> nonzero_counters() {
  std::lock_guard lock(mutex);
  std::map<std::string, int64_t> values;
  for (const auto& [name, value] : counters) {
    if (value) values[name] = value;
  }
  return values;
}

void clear_counters() {
  std::lock_guard lock(mutex);
  for (auto& [name, value] : counters) value = 0;
}

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Metric& metric(const std::string& name) {
  std::lock_guard lock(mutex);
  return metrics[name];
}

void sample(Metric& metric, int64_t value, int64_t time_ns) {
  std::lock_guard lock(mutex);
  if (metric.count < kMaxSamples) metric.samples.emplace_back();
  metric.samples[metric.count++ % kMaxSamples] = {time_ns, value};
  metric.total += value;
}

std::map<std::string, Metric> sampled_metrics() {
  std::lock_guard lock(mutex);
  auto sampled = metrics;
  std::erase_if(sampled, [](const auto& entry) { return entry.second.count == 0; });
  return sampled;
}

void clear_metrics() {
  std::lock_guard lock(mutex);
  for (auto& [name, metric] : metrics) metric = {};
}

}  // namespace xlaplugin
