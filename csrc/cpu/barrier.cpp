// XLA:CPU drops its own barriers before it merges equal work, but it cannot see through this custom
// call. The results alias the operands, so the handler has nothing to do.
#include <c10/macros/Export.h>
#include <xla/ffi/api/ffi.h>

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_barrier(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static auto* handler =
      ffi::Ffi::Bind()
          .RemainingArgs()
          .RemainingRets()
          .To([](ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); })
          .release();
  return handler->Call(frame);
}
