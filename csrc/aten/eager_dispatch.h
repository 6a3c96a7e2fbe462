// The first way to run: a call goes straight to ATen's CPU kernel, on the memory of its cells.
#pragma once

#include "aten/memo.h"

namespace xlaplugin {

// As `XLA_EXECUTION` has them.
enum class Execution { kCompile, kAuto, kInterpret };
void set_execution(Execution execution);

// Whether this thread's calls may run without a program.
bool interprets();

// Replaces the arguments with the results. Gives false if the call has to be recorded instead. Must
// not be called under the trace lock, and neither must the others.
bool dispatch_eagerly(const std::shared_ptr<Entry>& entry, const Arguments& arguments, Stack* stack,
                      int64_t start_ns);

// Gives `to` the value that is all of `from`, if it can be done with no node.
bool share_eagerly(const at::Tensor& to, const at::Tensor& from);

// The tensor's own memory, if reading it needs neither a run nor Python.
std::optional<at::Tensor> read_eagerly(const at::Tensor& tensor);

// A read has to go through Python from when a program starts until that has seen all of them end.
void set_runs_in_flight(bool in_flight);

// How many segments a read has ended without Python.
int64_t eager_reads();

}  // namespace xlaplugin
