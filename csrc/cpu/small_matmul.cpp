// A small float32 matmul inside an XLA:CPU program. It takes a few microseconds, which is less
// than XLA's hand-over to other threads, or a call through torch's dispatcher, would add.
#include <ATen/native/CPUBlas.h>
#include <xla/ffi/api/ffi.h>

namespace xlaplugin {
namespace {

using Matrix = xla::ffi::BufferR2<xla::ffi::F32>;

xla::ffi::Error small_matmul(Matrix a, Matrix b, xla::ffi::Result<Matrix> product) {
  int64_t rows = a.dimensions()[0], inner = a.dimensions()[1], columns = b.dimensions()[1];
  try {
    at::native::cpublas::brgemm(rows, columns, inner, inner, columns, columns, /*add_C=*/false,
                                a.typed_data(), b.typed_data(), product->typed_data());
  } catch (const std::exception& raised) {
    return xla::ffi::Error::Internal(raised.what());
  }
  return xla::ffi::Error::Success();
}

}  // namespace
}  // namespace xlaplugin

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_small_matmul(XLA_FFI_CallFrame* frame) {
  using xlaplugin::Matrix;
  static auto* handler = xla::ffi::Ffi::Bind()
                             .Arg<Matrix>()
                             .Arg<Matrix>()
                             .Ret<Matrix>()
                             .To(xlaplugin::small_matmul)
                             .release();
  return handler->Call(frame);
}
