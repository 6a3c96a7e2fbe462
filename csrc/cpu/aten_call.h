#pragma once

#include <string>

namespace xlaplugin {

// The latest error that this operator's kernel has raised inside a program, or an empty string.
// A run's status says only which call has failed.
std::string kernel_error(const std::string& op);

// Stops this thread's OpenMP team, which otherwise spins for milliseconds after each of ATen's
// parallel kernels, on the cores that a program needs. The next such kernel starts it again.
void pause_openmp();

}  // namespace xlaplugin
