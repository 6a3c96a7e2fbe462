#include "python/signals.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <csignal>
#include <utility>
#include <vector>

namespace xlaplugin {
namespace {

namespace py = pybind11;

std::atomic<uint64_t> arrived{0};  // Bit n - 1 is for signal n.

// Only the main thread uses these.
int depth = 0;
std::vector<std::pair<int, struct sigaction>> replaced;

bool has_python_handler(int number) {
  static py::handle getsignal =
      py::object(py::module_::import("_signal").attr("getsignal")).release();
  return PyCallable_Check(getsignal(number).ptr());
}

bool is_main_thread() {
  static py::handle main_thread =
      py::object(py::module_::import("threading").attr("main_thread")).release();
  return main_thread().attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

void restore() {
  for (const auto& [number, action] : replaced) sigaction(number, &action, nullptr);
  replaced.clear();
  for (uint64_t due = arrived.exchange(0), number = 1; due; due >>= 1, ++number) {
    if (due & 1) std::raise(static_cast<int>(number));
  }
}

}  // namespace

void HeldSignals::hold() {
  if (!is_main_thread()) return;
  if (depth == 0) {
    struct sigaction note{};
    note.sa_handler = [](int number) { arrived |= uint64_t{1} << (number - 1); };
    note.sa_flags = SA_RESTART;
    for (int number = 1; number < NSIG; ++number) {
      if (!has_python_handler(number)) continue;
      sigaction(number, &note, &replaced.emplace_back(number, note).second);
    }
  }
  ++depth;
  holds_ = true;
  if (depth == 1 && PyErr_CheckSignals() < 0) {
    py::error_already_set raised;
    release();
    throw raised;
  }
}

void HeldSignals::release() {
  if (std::exchange(holds_, false) && --depth == 0) restore();
}

bool HeldSignals::are_waiting() { return arrived != 0 && is_main_thread() && depth == 1; }

}  // namespace xlaplugin
