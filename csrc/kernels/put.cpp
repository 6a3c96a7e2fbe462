// Sets some elements of an array in place, unless it is stopped. XLA:CPU would repeat its own
// update inside each reader's kernel, and copy the whole array twice to keep it for them.
#include <c10/macros/Export.h>
#include <xla/ffi/api/ffi.h>

#include <cstring>

namespace xlaplugin {
namespace {

// The result is the buffer of the first operand.
xla::ffi::Error put(xla::ffi::AnyBuffer, xla::ffi::Buffer<xla::ffi::S64> places,
                    xla::ffi::AnyBuffer values, xla::ffi::Buffer<xla::ffi::PRED> stopped,
                    xla::ffi::Result<xla::ffi::AnyBuffer> whole) {
  if (*stopped.typed_data()) return xla::ffi::Error::Success();
  const size_t width = xla::ffi::ByteWidth(values.element_type()), count = places.element_count();
  const int64_t* place = places.typed_data();
  for (size_t begin = 0, end = 0; begin < count; begin = end) {
    while (++end < count && place[end] == place[end - 1] + 1) continue;
    std::memcpy(static_cast<char*>(whole->untyped_data()) + place[begin] * width,
                static_cast<char*>(values.untyped_data()) + begin * width, (end - begin) * width);
  }
  return xla::ffi::Error::Success();
}

}  // namespace
}  // namespace xlaplugin

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_put(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<ffi::AnyBuffer>()
                             .Arg<ffi::Buffer<ffi::S64>>()
                             .Arg<ffi::AnyBuffer>()
                             .Arg<ffi::Buffer<ffi::PRED>>()
                             .Ret<ffi::AnyBuffer>()
                             .To(xlaplugin::put)
                             .release();
  return handler->Call(frame);
}
