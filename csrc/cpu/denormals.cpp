#include "cpu/denormals.h"

#include <ATen/Context.h>
#include <xla/ffi/api/ffi.h>

#include <cfloat>
#include <condition_variable>

namespace xlaplugin {
namespace {

std::atomic<bool> flushes_denormals{false}, is_pool_set{false};

// No thread leaves until all have arrived, so each thread of the pool runs exactly one task.
struct Rendezvous {
  bool arrive() {
    at::globalContext().setFlushDenormal(flushes_denormals);
    std::unique_lock lock(mutex);
    if (--absent <= 0) changed.notify_all();
    return changed.wait_for(lock, std::chrono::seconds(2), [&] { return absent <= 0; });
  }

  std::mutex mutex;
  std::condition_variable changed;
  int64_t absent = 0;
};

// XLA sets the mode of a pool's thread once, and that of the thread which starts a run each time.
xla::ffi::Error set_denormal_mode(xla::ffi::ThreadPool pool,
                                  xla::ffi::Result<xla::ffi::Buffer<xla::ffi::PRED>> done) {
  at::globalContext().setFlushDenormal(flushes_denormals);
  *done->typed_data() = false;
  if (is_pool_set) return xla::ffi::Error::Success();
  static std::mutex one_device_at_a_time;
  std::lock_guard lock(one_device_at_a_time);
  if (is_pool_set) return xla::ffi::Error::Success();
  auto rendezvous = std::make_shared<Rendezvous>();
  rendezvous->absent = pool.num_threads() + 1;
  for (int64_t i = 0; i < pool.num_threads(); ++i) pool.Schedule([=] { rendezvous->arrive(); });
  is_pool_set = rendezvous->arrive();
  return xla::ffi::Error::Success();
}

}  // namespace

bool has_denormal_mode() { return is_pool_set; }

void follow_denormal_mode() {
  volatile float smallest = FLT_MIN, half = smallest / 2;
  flushes_denormals = half == 0;
  is_pool_set = false;
}

}  // namespace xlaplugin

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_denormals(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .Ret<ffi::Buffer<ffi::PRED>>()
                             .To(xlaplugin::set_denormal_mode)
                             .release();
  return handler->Call(frame);
}
