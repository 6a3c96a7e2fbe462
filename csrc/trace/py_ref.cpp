#include "trace/py_ref.h"

#include <Python.h>
#include <c10/util/Synchronized.h>

#include <atomic>
#include <vector>

namespace xlaplugin {
namespace {

std::atomic<bool> stopped{false};
auto& queued = *new c10::Synchronized<std::vector<PyObject*>>;

int drain(void*) {
  release_queued();
  return 0;
}

}  // namespace

void release_later(PyObject* object) {
  if (stopped) return;
  bool first = queued.withLock([&](auto& objects) {
    objects.push_back(object);
    return objects.size() == 1;
  });
  // If the interpreter's own queue is full, the next cut drains ours.
  if (first) Py_AddPendingCall(drain, nullptr);
}

void release_queued() {
  if (stopped) return;
  auto objects = queued.withLock([](auto& all) { return std::exchange(all, {}); });
  for (PyObject* object : objects) Py_DECREF(object);
}

void stop_releasing() { stopped = true; }

}  // namespace xlaplugin
