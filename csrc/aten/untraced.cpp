#include "aten/untraced.h"

// Declared here because their header is slow to compile.
namespace torch::jit::tracer {
const std::shared_ptr<TracingState>& getTracingState();
void setTracingState(std::shared_ptr<TracingState> state);
}  // namespace torch::jit::tracer

namespace xlaplugin {

bool is_traced() { return torch::jit::tracer::getTracingState() != nullptr; }

Untraced::Untraced() : state_(torch::jit::tracer::getTracingState()) {
  if (state_) torch::jit::tracer::setTracingState(nullptr);
}

Untraced::~Untraced() {
  if (state_) torch::jit::tracer::setTracingState(std::move(state_));
}

}  // namespace xlaplugin
