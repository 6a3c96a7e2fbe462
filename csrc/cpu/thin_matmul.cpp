// Float32 matmuls of a few rows by a matrix, as in decoding, which are bound by memory bandwidth. A
// BLAS would first pack the matrix, or read it as one stream on one thread, at a third of the rate.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "aten/description.h"
#include "cpu/lanes.h"
#include "cpu/parts.h"

namespace xlaplugin {
namespace {

constexpr int64_t kMaxThinRows = 8;  // As in `_lowering/platforms/cpu/matmul.py`.
constexpr int64_t kNumbersForAThread = 1 << 14;
constexpr int64_t kColumnsInCache = 1 << 10;
// Shorter dense runs fill too few lanes. A tiny matmul still gains by avoiding ATen's overhead.
constexpr int64_t kMinRun = 32, kMaxTinyWork = 1 << 11;
constexpr int kStreams = 4;

// `sums` grows by `a @ b`. The rows of `a` and of `sums` are dense.
struct Thin {
  int64_t rows, inner;
  const float *a, *b;
  float* sums;
  int64_t a_pitch, b_pitch, sums_pitch;
  bool by_columns;  // Whether it is the columns of `b` that are dense.
};

template <int kRows, int kColumns>
XLA_INLINED void add_dots(const Thin& job, int64_t row, int64_t column, int64_t apart) {
  const float *a = job.a + row * job.a_pitch, *b = job.b + column * job.b_pitch;
  Lanes sums[kRows * kColumns] = {};
  int64_t whole = job.inner - job.inner % kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kColumns; ++n) {
      sums[n] +=
          lanes(a + n % kRows * job.a_pitch + i) * lanes(b + n / kRows * apart * job.b_pitch + i);
    }
  }
#pragma GCC unroll 16
  for (int n = 0; n < kRows * kColumns; ++n) {
    float sum = sum_of(sums[n]);
    for (int64_t i = whole; i < job.inner; ++i) {
      sum += a[n % kRows * job.a_pitch + i] * b[n / kRows * apart * job.b_pitch + i];
    }
    job.sums[(row + n % kRows) * job.sums_pitch + column + n / kRows * apart] += sum;
  }
}

template <int kColumns>
XLA_INLINED void add_columns(const Thin& job, int64_t column, int64_t apart) {
  int64_t row = 0;
  for (; row + 2 <= job.rows; row += 2) add_dots<2, kColumns>(job, row, column, apart);
  if (row < job.rows) add_dots<1, kColumns>(job, row, column, apart);
}

template <int kTerms>
XLA_INLINED void add_rows(const Thin& job, int64_t first, int64_t apart, int64_t begin,
                          int64_t end) {
  const float* b = job.b + first * job.b_pitch;
  const int64_t pitch = apart * job.b_pitch;
  for (int64_t row = 0; row < job.rows; ++row) {
    float weights[kTerms], *sums = job.sums + row * job.sums_pitch;
    for (int n = 0; n < kTerms; ++n) weights[n] = job.a[row * job.a_pitch + first + n * apart];
    int64_t i = begin;
    for (; i + kLanes <= end; i += kLanes) {
      Lanes sum = weights[0] * lanes(b + i);
#pragma GCC unroll 16
      for (int n = 1; n < kTerms; ++n) sum += weights[n] * lanes(b + n * pitch + i);
      lanes(sums + i) += sum;
    }
    for (; i < end; ++i) {
      float sum = weights[0] * b[i];
      for (int n = 1; n < kTerms; ++n) sum += weights[n] * b[n * pitch + i];
      sums[i] += sum;
    }
  }
}

// Reads `b` in several streams that lie far apart, so that the processor prefetches each.
XLA_VECTORISED void add_matmul(const Thin job, int64_t begin, int64_t end) {
  if (job.by_columns) {
    int64_t apart = (end - begin) / kStreams;
    for (int64_t i = begin; i < begin + apart; ++i) add_columns<kStreams>(job, i, apart);
    for (int64_t i = begin + kStreams * apart; i < end; ++i) add_columns<1>(job, i, 0);
    return;
  }
  for (int64_t apart = job.inner / (2 * kStreams); begin < end; begin += kColumnsInCache) {
    int64_t stop = std::min(begin + kColumnsInCache, end);
    for (int64_t i = 0; i < apart; ++i) add_rows<2 * kStreams>(job, i, apart, begin, stop);
    for (int64_t i = 2 * kStreams * apart; i < job.inner; ++i) add_rows<1>(job, i, 0, begin, stop);
  }
}

bool is_dense_along(const at::Tensor& x, int64_t dim) {
  return x.strides()[dim] == 1 || x.sizes()[dim] == 1;
}

bool lies_by_columns(const at::Tensor& b) {
  return is_dense_along(b, 0) && (b.size(1) == 1 || b.stride(1) != 1);
}

// `bias` is null, or has a number for each column.
void multiply_thin(const at::Tensor& rows, const at::Tensor& b, const float* bias,
                   const at::Tensor& out) {
  at::Tensor a = is_dense_along(rows, 1) ? rows : rows.contiguous();
  bool by_columns = lies_by_columns(b);
  Thin job{a.size(0),
           a.size(1),
           a.const_data_ptr<float>(),
           b.const_data_ptr<float>(),
           out.mutable_data_ptr<float>(),
           a.stride(0),
           b.stride(by_columns),
           out.stride(0),
           by_columns};
  int64_t grain = std::max<int64_t>(kNumbersForAThread / (job.rows * job.inner), kLanes);
  in_parts(b.size(1), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* sums = job.sums + row * job.sums_pitch + begin;
      bias ? std::copy(bias + begin, bias + end, sums) : std::fill_n(sums, end - begin, 0.f);
    }
    add_matmul(job, begin, end);
  });
}

bool is_plain_float(const at::Tensor& x, int64_t rank) {
  return x.scalar_type() == c10::kFloat && x.dim() == rank && x.numel() && !x.is_neg() &&
         !x._is_zerotensor();
}

bool is_thin(const at::Tensor& a, const at::Tensor& b) {
  if (!is_plain_float(a, 2) || !is_plain_float(b, 2) || a.size(1) != b.size(0)) return false;
  int64_t dense = lies_by_columns(b) ? 0 : 1;
  bool pays = b.size(dense) >= kMinRun || a.size(0) * b.numel() <= kMaxTinyWork;
  return is_dense_along(b, dense) && pays && (a.size(0) <= kMaxThinRows || a.size(1) == 1);
}

bool is_one(const c10::IValue& x) { return x.isInt() && x.toInt() == 1; }

// `mm` and `addmm` for the interpreter. All else, with its errors, is left to ATen.
bool thin_or_not(const c10::OperatorHandle& op, Stack& stack, Seed) {
  bool adds = stack.size() == 5 && is_one(stack[3]) && is_one(stack[4]);
  if (op.operator_name().overload_name.empty() && (adds || stack.size() == 2)) {
    const at::Tensor &bias = stack[0].toTensor(), &a = stack[adds].toTensor(),
                     &b = stack[adds + 1].toTensor();
    if (is_thin(a, b) &&
        (!adds || (is_plain_float(bias, 1) && bias.size(0) == b.size(1) && bias.is_contiguous()))) {
      at::Tensor out = at::detail::empty_cpu({a.size(0), b.size(1)}, c10::kFloat);
      multiply_thin(a, b, adds ? bias.const_data_ptr<float>() : nullptr, out);
      stack.clear();
      stack.emplace_back(std::move(out));
      return true;
    }
  }
  op.callBoxed(stack);
  return true;
}

at::Tensor& thin_matmul(const at::Tensor& a, const at::Tensor& b, at::Tensor& out) {
  if (!is_thin(a, b)) return at::mm_out(out, a, b);
  multiply_thin(a, b, nullptr, out);
  return out;
}

}  // namespace

// Only programs call it, with shapes that `_lowering/platforms/cpu/matmul.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def("thin_matmul(Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)", thin_matmul);
  add_substitute("aten::mm", thin_or_not);
  add_substitute("aten::addmm", thin_or_not);
}

}  // namespace xlaplugin
