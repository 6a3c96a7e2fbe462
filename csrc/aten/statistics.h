// Counters and metrics, which `debug.metrics` presents.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace xlaplugin {

struct Metric {
  int64_t count = 0;
  int64_t total = 0;
  std::vector<std::pair<int64_t, int64_t>> samples;  // The latest (time, value), in a ring.
};

// The references stay valid for the life of the process.
std::atomic<int64_t>& counter(const std::string& name);
Metric& metric(const std::string& name);

int64_t now_ns();
void sample(Metric& metric, int64_t value, int64_t time_ns = now_ns());

std::map<std::string, int64_t> nonzero_counters();
std::map<std::string, Metric> sampled_metrics();
void clear_counters();
void clear_metrics();

}  // namespace xlaplugin
