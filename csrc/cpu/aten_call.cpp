// Runs an ATen CPU kernel inside an XLA:CPU program. `_lowering/platforms/cpu/aten_calls.py` emits
// the calls.
//
// A call is cut into slices that run single-threaded on XLA's own pool. With OpenMP, each pool
// thread would start a team of its own, and the teams would fight XLA's other work for the cores.
#include "cpu/aten_call.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Synchronized.h>
#include <unistd.h>
#include <xla/ffi/api/ffi.h>

#include <bit>

// These are per thread, unlike at::set_num_threads. A build of torch may lack either library.
extern "C" {
[[gnu::weak]] void omp_set_num_threads(int);
[[gnu::weak]] int omp_pause_resource_all(int);
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
}

namespace xlaplugin {
namespace {

namespace ffi = xla::ffi;

class SingleThreaded {
 public:
  SingleThreaded() {
    if (omp_set_num_threads) omp_set_num_threads(1);
    if (MKL_Set_Num_Threads_Local) mkl_ = MKL_Set_Num_Threads_Local(1);
  }
  ~SingleThreaded() {
    if (omp_set_num_threads) omp_set_num_threads(openmp_);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(mkl_);
  }

 private:
  int openmp_ = at::get_num_threads();
  int mkl_ = 0;
};

constexpr int64_t kSliceBytes = 1 << 19;
const pid_t first_process = getpid();

auto& kernel_errors = *new c10::Synchronized<std::unordered_map<std::string, std::string>>;

struct Argument {
  c10::IValue value;
  int64_t split = -1;  // The dimension along which the slices divide a tensor, if they do.

  c10::IValue slice(int64_t index, int64_t count) const {
    if (split < 0) return value;
    int64_t size = value.toTensor().size(split);
    return value.toTensor().slice(split, size * index / count, size * (index + 1) / count);
  }
};

// The program describes the call as a list of integers, with no pointers or process-local ids, so
// that it still runs when loaded from the disk cache.
class Reader {
 public:
  explicit Reader(ffi::Span<const int64_t> words) : next_(words.begin()) {}

  int64_t word() { return *next_++; }

  Argument tensor(const ffi::AnyBuffer& buffer) {
    at::TensorOptions options(static_cast<c10::ScalarType>(word()));
    c10::IntArrayRef sizes = list(), strides = list();
    return {at::from_blob(buffer.untyped_data(), sizes, strides, options), word()};
  }

  Argument argument(const c10::TypePtr& type, const ffi::RemainingArgs& buffers) {
    enum Tag : int64_t { kNone, kTensor, kInt, kFloat, kBool, kList, kText, kDevice };
    switch (word()) {
      case kTensor:
        return tensor(*buffers.get<ffi::AnyBuffer>(operands_++));
      case kInt:
        return {word()};
      case kFloat:
        return {std::bit_cast<double>(word())};
      case kBool:
        return {word() != 0};
      case kList: {
        auto optional = type->cast<c10::OptionalType>();
        c10::impl::GenericList items(
            (optional ? optional->getElementType() : type)->containedType(0));
        for (int64_t count = word(); count > 0; --count) {
          items.push_back(argument(items.elementType(), buffers).value);
        }
        return {items};
      }
      case kText: {
        c10::IntArrayRef bytes = list();
        return {std::string(bytes.begin(), bytes.end())};
      }
      case kDevice:
        return {c10::Device(c10::kCPU)};
      default:
        return {};
    }
  }

 private:
  c10::IntArrayRef list() {
    auto count = static_cast<size_t>(word());
    return {std::exchange(next_, next_ + count), count};
  }

  const int64_t* next_;
  size_t operands_ = 0;
};

struct Result {
  int64_t position;  // Its index among the returned tensors, or ~i for a mutated argument i.
  Argument target;
  std::vector<at::Tensor> terms;  // One a slice. A result that is not split is their sum.
};

struct Job {
  explicit Job(c10::OperatorHandle op) : op(std::move(op)) {}

  // Chooses the number of slices: one for each thread, and more while that keeps ATen's temporaries
  // in the cache and the operands that are not split stay small beside a slice's share.
  void divide(int64_t most, int64_t threads) {
    int64_t divided = 0, repeated = 0;
    auto weigh = [&](const Argument& item) {
      if (item.value.isTensor())
        (item.split < 0 ? repeated : divided) += item.value.toTensor().nbytes();
    };
    for (const Argument& argument : arguments) weigh(argument);
    for (const Result& result : results) weigh(result.target);
    int64_t rounds = divided / std::max(kSliceBytes, 8 * repeated) / threads;
    slices = std::clamp<int64_t>(most, 1, threads * std::max<int64_t>(rounds, 1));
    for (Result& result : results) result.terms.resize(slices);
  }

  void compute(int64_t slice) {
    torch::jit::Stack stack;
    for (const Argument& argument : arguments) stack.push_back(argument.slice(slice, slices));
    bool in_place = stack.size() < op.schema().arguments().size();
    if (in_place) {
      for (const Result& result : results) {
        bool is_term = result.target.split < 0 && slice > 0;
        stack.push_back(is_term ? at::empty_like(result.target.value.toTensor())
                                : result.target.slice(slice, slices));
      }
    }
    torch::jit::Stack changed(stack.size());
    for (const Result& result : results) {
      if (result.position >= 0) continue;
      changed[~result.position] = stack[~result.position] =
          stack[~result.position].toTensor().clone();
    }
    op.callBoxed(stack);
    std::vector<at::Tensor> returned;
    for (const c10::IValue& value : stack) {
      if (value.isTensor()) returned.push_back(value.toTensor());
      if (value.isTensorList()) std::ranges::copy(value.toTensorVector(), back_inserter(returned));
    }
    for (Result& result : results) {
      int64_t position = result.position;
      const at::Tensor& value =
          position < 0 ? changed[~position].toTensor() : returned.at(position);
      const at::Tensor& target = result.target.value.toTensor();
      TORCH_CHECK(!failure || (value.sizes() == target.sizes() && value.dtype() == target.dtype()),
                  "It gave ", value.dtype(), value.sizes(), ", but its fake kernel gives ",
                  target.dtype(), target.sizes(), ".");
      if (result.target.split < 0 && slice > 0) {
        result.terms[slice] = value;
      } else if (!in_place) {
        result.target.slice(slice, slices).toTensor().copy_(value);
      }
    }
  }

  // Adds in a fixed order, so that every run rounds alike. Half precision is rounded once.
  void sum_terms() {
    for (const Result& result : results) {
      if (result.target.split >= 0 || slices == 1) continue;
      const at::Tensor& target = result.target.value.toTensor();
      at::Tensor sum = target.to(at::toOpMathType(target.scalar_type()));
      for (int64_t slice = 1; slice < slices; ++slice) sum.add_(result.terms[slice]);
      target.copy_(sum);
    }
  }

  template <typename Step>
  void guarded(const Step& step) {
    try {
      c10::InferenceMode no_autograd;
      std::optional<SingleThreaded> single_threaded;
      if (!failure) single_threaded.emplace();
      step();
    } catch (const c10::Error& raised) {
      if (!failed.exchange(true)) error = raised.what_without_backtrace();
    } catch (const std::exception& raised) {
      if (!failed.exchange(true)) error = raised.what();
    }
  }

  void run(int64_t slice) {
    guarded([&] { compute(slice); });
    if (++finished < slices) return;
    if (!failed) guarded([&] { sum_terms(); });
    if (failure && (*failure = failed)) {
      kernel_errors.withLock([&](auto& errors) { errors[op.schema().name()] = error; });
      // What follows in the program still runs, and might take these for indices.
      for (const Result& result : results) {
        const at::Tensor& target = result.target.value.toTensor();
        std::fill_n(static_cast<char*>(target.data_ptr()), target.nbytes(), 0);
      }
    }
    failed && !failure ? done.SetError(ffi::Error::Internal(error)) : done.SetAvailable();
  }

  void work() {
    for (int64_t slice; (slice = started++) < slices;) run(slice);
  }

  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<Result> results;
  // Set for a kernel that may reject its data: the run goes on, and this output reports the error.
  // Such a call is not sliced, and may use ATen's own threads.
  bool* failure = nullptr;
  int64_t slices = 1;
  std::atomic<int64_t> started{0};
  std::atomic<int64_t> finished{0};
  std::atomic<bool> failed{false};
  std::string error;
  ffi::Promise done;
};

ffi::Future call_aten(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view name, std::string_view overload,
                      ffi::Span<const int64_t> words) {
  auto job = std::make_shared<Job>(c10::Dispatcher::singleton().findSchemaOrThrow(
      std::string(name).c_str(), std::string(overload).c_str()));
  ffi::Future future(job->done);
  job->guarded([&] {
    Reader reader(words);
    int64_t most = reader.word();
    size_t count = results.size() - reader.word();
    if (count < results.size()) {
      job->failure = static_cast<bool*>((*results.get<ffi::AnyBuffer>(count))->untyped_data());
    }
    for (const c10::Argument& argument : job->op.schema().arguments()) {
      if (!argument.is_out()) job->arguments.push_back(reader.argument(argument.type(), operands));
    }
    for (size_t i = 0; i < count; ++i) {
      ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
      job->results.push_back({reader.word(), reader.tensor(buffer), {}});
    }
    job->divide(most, std::max<int64_t>(pool.num_threads(), 1));
  });
  for (int64_t helper = 1; helper < std::min(job->slices, pool.num_threads()); ++helper) {
    pool.Schedule([=] { job->work(); });
  }
  job->work();
  return future;
}

}  // namespace

void pause_openmp() {
  constexpr int kSoftly = 1;  // `omp_pause_soft`, which keeps the settings.
  // After a fork, libgomp would wait for ever for the parent's threads.
  bool may_have_team = at::get_num_threads() > 1 && getpid() == first_process;
  if (omp_pause_resource_all && may_have_team) omp_pause_resource_all(kSoftly);
}

std::string kernel_error(const std::string& op) {
  return kernel_errors.withLock([&](auto& errors) { return errors[op]; });
}

}  // namespace xlaplugin

extern "C" C10_EXPORT XLA_FFI_Error* xlaplugin_call_aten(XLA_FFI_CallFrame* frame) {
  static auto* handler = xla::ffi::Ffi::Bind()
                             .Ctx<xla::ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<std::string_view>("name")
                             .Attr<std::string_view>("overload")
                             .Attr<xla::ffi::Span<const int64_t>>("words")
                             .To(xlaplugin::call_aten)
                             .release();
  return handler->Call(frame);
}
