// XLA:CPU drops its own barriers before it merges equal work. This call it cannot see through. Its
// results are its operands' buffers, so there is nothing to do.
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
