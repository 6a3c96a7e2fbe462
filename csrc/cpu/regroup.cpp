// Copies the bytes of its operands, one after the other, into its results. XLA:CPU would compile a
// kernel for each piece, since their offsets differ.
#include <c10/macros/Export.h>
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <span>

namespace xlaplugin {
namespace {

std::span<std::byte> bytes_of(const xla::ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

xla::ffi::Error regroup(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results) {
  std::span<std::byte> source;
  size_t next = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    for (auto target = bytes_of(**results.get<xla::ffi::AnyBuffer>(i)); !target.empty();) {
      while (source.empty()) source = bytes_of(*operands.get<xla::ffi::AnyBuffer>(next++));
      size_t count = std::min(source.size(), target.size());
      std::copy_n(source.begin(), count, target.begin());
      source = source.subspan(count);
      target = target.subspan(count);
    }
  }
  return xla::ffi::Error::Success();
}

}  // namespace
}  // namespace xlaplugin

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_regroup(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().To(xlaplugin::regroup).release();
  return handler->Call(frame);
}
