// Why kernels inside programs have failed. A run's status only says which.
#pragma once

#include <string>

namespace xlaplugin {

void note_kernel_error(const std::string& op, const std::string& error);

// The latest of an operator, or nothing.
std::string kernel_error(const std::string& op);

}  // namespace xlaplugin
