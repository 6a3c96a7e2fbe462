// Keeps Python's signal handlers out of code that they must neither re-enter nor cut short.
#pragma once

namespace xlaplugin {

// From `hold` to `release`, a signal that has a Python handler is only noted, and is raised again
// at the end. They nest, need the GIL, and do nothing off the main thread, where no handler runs.
class HeldSignals {
 public:
  // First runs the handlers that are already due, and throws what they raise.
  void hold();
  void release();
  ~HeldSignals() { release(); }

  // Whether a wait should end early, so that the handlers can run.
  static bool are_waiting();

 private:
  bool holds_ = false;
};

}  // namespace xlaplugin
