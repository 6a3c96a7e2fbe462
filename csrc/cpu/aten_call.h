#pragma once

#include <string>

namespace xlaplugin {

// The latest error that this operator's kernel has raised inside a program, or an empty string.
// A run's status says only which call has failed.
std::string kernel_error(const std::string& op);

}  // namespace xlaplugin
