#include "cpu/kernel_errors.h"

#include <c10/util/Synchronized.h>

#include <unordered_map>

namespace xlaplugin {
namespace {

auto& kernel_errors = *new c10::Synchronized<std::unordered_map<std::string, std::string>>;

}  // namespace

void note_kernel_error(const std::string& op, const std::string& error) {
  kernel_errors.withLock([&](auto& errors) { errors[op] = error; });
}

std::string kernel_error(const std::string& op) {
  return kernel_errors.withLock([&](auto& errors) { return errors[op]; });
}

}  // namespace xlaplugin
