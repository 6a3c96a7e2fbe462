// Eager dispatch: a call goes straight to ATen's CPU kernel, on the memory of its cells.
#pragma once

#include "aten/memo.h"

namespace xlaplugin {

// The values of `XLA_EXECUTION`.
enum class Execution { kCompile, kAuto, kInterpret };
inline std::atomic<Execution> execution_mode = Execution::kCompile;

// True from the start of a program until Python has seen every run end. Reads then go through
// Python.
inline std::atomic<bool> runs_in_flight = false;

// How many segments a read has ended without Python.
inline std::atomic<int64_t> eager_reads = 0;

// Whether this thread's calls may run without a program.
bool interprets();

// Replaces the arguments with the results. Returns false if the call has to be recorded instead.
// This and the functions below must not be called under the trace lock.
bool dispatch_eagerly(const std::shared_ptr<Entry>& entry, const Arguments& arguments, Stack* stack,
                      int64_t start_ns);

// Makes `to` share the value of `from`, and returns false unless both cover their whole cells.
bool share_eagerly(const at::Tensor& to, const at::Tensor& from);

// The tensor's own memory, if reading it needs neither a run nor Python.
std::optional<at::Tensor> read_eagerly(const at::Tensor& tensor);

}  // namespace xlaplugin
