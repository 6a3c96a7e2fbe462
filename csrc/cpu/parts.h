// Shares work among torch's threads. Inside a program, each slice of a call has just one.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

namespace xlaplugin {

// Calls `work(begin, end)` for parts of the range up to `size`, of at least about `grain` each.
template <typename Work>
void in_parts(int64_t size, int64_t grain, const Work& work) {
  if (size < 2 * grain || at::get_num_threads() == 1) return work(0, size);
  // `at::parallel_for` has threads only in code built with OpenMP, as TensorIterator is.
  at::Tensor places = at::empty({size}, c10::kByte);
  auto* first = static_cast<char*>(places.data_ptr());
  at::TensorIterator::borrowing_nullary_op(places).for_each(
      [&](char** data, const int64_t*, int64_t count, int64_t) {
        work(data[0] - first, data[0] - first + count);
      },
      grain);
}

}  // namespace xlaplugin
