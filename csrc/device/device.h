// The xla device as torch sees it: one device a process, with one stream.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

namespace xlaplugin {

constexpr c10::DeviceType kXla = c10::DeviceType::PrivateUse1;

inline c10::Device xla_device() { return {kXla, 0}; }

// Whether this thread is capturing a graph: see aten/replay.h.
inline thread_local bool is_capturing_graph = false;

// guard.cpp
void check_device(c10::Device device);

namespace host {
// Runs all that is pending and waits. It takes the GIL, and python/host.cpp defines it.
void synchronize();
}  // namespace host

// pinned.cpp
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

// generator.cpp
at::Generator make_generator();
const at::Generator& default_generator();

// Advances `generator`, or the default one, and gives the seed of one random operator.
uint64_t draw_seed(const std::optional<at::Generator>& generator);

}  // namespace xlaplugin
