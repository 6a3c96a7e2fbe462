#include "aten/eager_dispatch.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include "aten/host.h"
#include "aten/host_values.h"
#include "aten/observation.h"
#include "aten/on_host.h"
#include "aten/op_log.h"
#include "aten/statistics.h"
#include "aten/tensors.h"
#include "aten/work.h"

namespace xlaplugin {
namespace {

// One call's operands as CPU tensors. They alias each other just as the xla tensors do.
class CpuViews {
 public:
  CpuViews(const Description& call, const Arguments& arguments)
      : call_(call), operands_(arguments.operands) {}

  // Returns false if something has to run first. Needs the trace lock.
  bool bind(OpLog::Call& logged, bool has_waited) {
    bool writes = false, has_indices = false;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Cell& cell = checked_cell(*operands_[i]);
      const Data* data = cell.value.data();
      if (cell.is_pending() || (data && !data->host && !is_overwritten(i))) return false;
      is_exact &= is_exact_on_the_host(call_.operands[i].dtype, operands_[i]->numel()) &&
                  !(data && data->is_inexact_in(step_trace().segment));
      writes |= call_.is_written[i];
      has_indices |= call_.operands[i].dtype == c10::kLong || call_.operands[i].dtype == c10::kInt;
    }
    // Eager would not get this far if a check is going to fail, and backward kernels trust indices.
    if ((writes || has_indices) && step_trace().late_checks()) return false;
    bool may_wait = !is_accelerator || logged.phase != Phase::kForward;
    if (has_indices && may_wait && runs_in_flight && !has_waited) return false;

    segment_ = step_trace().segment;
    for (const at::Tensor* operand : operands_) {
      logged.operands.push_back({logged_index(cell_of(*operand)), operand->is_conj(),
                                 operand->is_neg(), operand->storage_offset()});
    }
    // Any cell that moves to new memory has done so before the first view is made.
    for (size_t i = 0; writes && i < operands_.size(); ++i) {
      if (call_.is_written[i] && !is_overwritten(i))
        bytes_on_host(cell_of(*operands_[i]), geometry_of(*operands_[i]), true);
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      Geometry view = geometry_of(*operands_[i]);
      Cell& cell = cell_of(*operands_[i]);
      if (is_overwritten(i) || !cell.nbytes) {
        tensors.push_back(at::detail::empty_strided_cpu(view.sizes, view.strides, view.dtype));
      } else {
        tensors.push_back(tensor_over(*bytes_on_host(cell, view, false), view));
      }
      in_place_.push_back(!is_overwritten(i) && cell.nbytes);
    }
    return true;
  }

  // Tells the cells what the kernel has written.
  void commit() {
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!call_.is_written[i]) continue;
      const at::Tensor& operand = *operands_[i];
      at::Tensor cpu_view = std::move(tensors[i]);
      bool is_resized = cpu_view.sizes() != operand.sizes();
      if (is_resized) resize(operand, cpu_view.sizes(), cpu_view.strides());
      if (call_.policy.foreach) operand.unsafeGetTensorImpl()->bump_version();
      if (!operand.numel()) continue;
      bool is_in_place = in_place_[i] && !is_resized && cpu_view.strides() == operand.strides();
      auto fresh = is_in_place ? nullptr : data_of(std::move(cpu_view));

      std::lock_guard lock(trace_mutex());
      Cell& cell = cell_of(operand);
      bool was_logged = cell.segment == segment_ && segment_ == step_trace().segment;
      int32_t index = cell.logged_index;
      if (fresh) {
        write(operand, {std::move(fresh), 0});
        if (was_logged && !cell.is_pending()) keep_in_log(cell, index);
      }
      if (Data* data = cell.value.data()) {
        if (is_in_place) relabel(cell, *data, geometry_of(operand));
        data->serial = 0;
        data->bounds.reset();
        data->segment = step_trace().segment;
        data->is_exact = is_exact;
      }
    }
  }

  bool is_of_this_segment() const { return segment_ == step_trace().segment; }

  c10::SmallVector<at::Tensor, 8> tensors;
  bool is_exact = true;  // As in `Data`, for the call's results.

 private:
  // Whether operand `i` gets fresh memory: the kernel sets all of it without reading it, no other
  // operand shares its cell, and its present memory cannot be written in place.
  bool is_overwritten(size_t i) const {
    if (i != 0 || !call_.policy.overwrites) return false;
    const Cell& cell = cell_of(*operands_[0]);
    const Data* data = cell.value.data();
    if (data && data->owned && data->host && cell.value.node.use_count() == 1) return false;
    auto is_other = [&](const at::Tensor* other) { return &cell_of(*other) != &cell; };
    return std::all_of(operands_.begin() + 1, operands_.end(), is_other) &&
           covers(geometry_of(*operands_[0]), cell.nbytes);
  }

  // Updates the layout after an in-place write, as `Cell::write` would. A cell that two dtypes
  // share is kept as bytes.
  static void relabel(Cell& cell, Data& data, const Geometry& view) {
    if (matches(view, cell.layout) || cell.value.node.use_count() > 1) return;
    if (covers(view, cell.nbytes)) {
      cell.layout = layout_of(view);
    } else if (view.dtype != cell.layout.dtype) {
      cell.layout = flat(c10::kByte, cell.nbytes);
    }
    data.dtype = cell.layout.dtype;
    data.sizes = cell.layout.sizes;
    data.strides = cell.layout.strides;
  }

  const Description& call_;
  c10::ArrayRef<const at::Tensor*> operands_;
  c10::SmallVector<bool, 8> in_place_;
  uint64_t segment_ = 0;
};

// Whether the value is a tensor, or a list that may hold some.
bool holds_tensors(const c10::IValue& value) {
  if (!value.isList()) return value.isTensor();
  auto items = value.toListRef();
  return !items.empty() && (items[0].isTensor() || items[0].isNone());
}

Stack with_cpu_views(c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<at::Tensor> views) {
  auto next = views.begin();
  auto convert = [&](const c10::IValue& item) -> c10::IValue {
    return item.isTensor() && is_xla(item.toTensor()) ? c10::IValue(*next++) : item;
  };
  Stack stack;
  stack.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().type() == kXla) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else {
      stack.push_back(holds_tensors(argument) ? map_items(argument, convert) : argument);
    }
  }
  return stack;
}

using Adopted = c10::SmallVector<std::pair<at::Tensor, c10::intrusive_ptr<Data>>, 2>;

// An xla tensor for a kernel's result. Its cell gets the data later, under the lock.
at::Tensor adopt(at::Tensor result, Adopted& adopted) {
  if (!result.defined()) return adopted.emplace_back().first;
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
      "The xla device supports only dense tensors, not sparse, quantized or nested ones.");
  auto data = data_of(std::move(result));
  at::Tensor tensor = allocate({data->dtype, data->sizes, data->strides});
  adopted.emplace_back(tensor, std::move(data));
  return tensor;
}

// An accelerator leaves a call to the host only if it is small and all that it reads is there.
bool suits_the_host(Entry& entry, const Arguments& arguments) {
  {
    std::lock_guard lock(trace_mutex());
    for (const at::Tensor* operand : arguments.operands) {
      const Value& value = checked_cell(*operand).value;
      if (value && !(value.data() && value.data()->host)) return false;
      // This step will leave the parameter on the device, so the next would have another graph.
      if (operand->requires_grad() && !step_trace().cells.empty()) return false;
    }
    if (entry.is_small) return *entry.is_small;
  }
  bool is_small = is_likely_small(*entry.description);
  std::lock_guard lock(trace_mutex());
  return *(entry.is_small = is_small);
}

}  // namespace

bool interprets() {
  Execution execution = execution_mode.load(std::memory_order_relaxed);
  if (execution == Execution::kCompile || is_tracing() || has_own_step()) return false;
  // These flags promise equal results for equal operands, which two processors cannot give.
  const at::Context& flags = at::globalContext();
  return !is_accelerator || !(flags.deterministicAlgorithms() || flags.deterministicCuDNN());
}

bool dispatch_eagerly(const std::shared_ptr<Entry>& entry, const Arguments& arguments, Stack* stack,
                      int64_t start_ns) {
  static Metric& tracing = metric("LazyTracing");
  const Description& call = *entry->description;
  auto is_recorded = [&] {
    const Trace& trace = step_trace();
    return trace.needs_compile ||
           (entry->is_hot && !trace.eager && execution_mode == Execution::kAuto);
  };
  if (std::lock_guard lock(trace_mutex()); is_recorded()) return false;
  // torch finds the results of an operator that has no Meta kernel with `zeros_like(a_fake)`.
  auto is_fake = [](const at::Tensor* x) { return x->storage().device_type() != kXla; };
  if (!call.may_run() || std::ranges::any_of(arguments.operands, is_fake)) return false;
  if (is_accelerator && !suits_the_host(*entry, arguments)) return false;
  OpLog::Call logged{entry, arguments.scalars, {}, {}, 0, {}, {}};
  CpuViews views(call, arguments);
  std::optional<OnHost> on_host(std::in_place);
  int64_t waited_ns = 0;
  while (true) {
    {
      std::lock_guard lock(trace_mutex());
      if (is_recorded()) return false;
      logged.phase = phase();
      if (views.bind(logged, waited_ns > 0)) break;
    }
    if (is_accelerator) return false;
    if (!host::bring_to_host(arguments.operands)) {
      // Only a program keeps the state that a failed step would overwrite.
      std::lock_guard lock(trace_mutex());
      step_trace().needs_compile = true;
      return false;
    }
    waited_ns = now_ns() - start_ns;
  }
  if (is_watched) logged.site = current_site();

  const c10::FunctionSchema& schema = call.op.schema();
  size_t count = schema.arguments().size();
  Stack results = with_cpu_views(torch::jit::last(*stack, count), views.tensors);
  int64_t kernel_start = now_ns();
  if (!call.run(results, [&] { return draw_seed(arguments.generator); })) return false;
  int64_t end_ns = now_ns();
  if (static auto& calls = counter("CallOnHost"); is_accelerator) ++calls;

  Adopted adopted;
  for (size_t i = 0; i < results.size(); ++i) {
    if (auto argument = aliased_argument(schema, i)) {
      results[i] = torch::jit::peek(*stack, *argument, count);
    } else if (results[i].isTensor()) {
      results[i] = adopt(std::move(results[i]).toTensor(), adopted);
    } else if (results[i].isTensorList()) {
      auto list = results[i].toTensorList();
      c10::List<at::Tensor> converted;
      for (size_t j = 0; j < list.size(); ++j) {
        converted.push_back(adopt(list.use_count() <= 2 ? list.extract(j) : list.get(j), adopted));
      }
      results[i] = std::move(converted);
    }
  }
  views.commit();
  on_host.reset();

  std::shared_ptr<OpLog> ended;
  {
    std::lock_guard lock(trace_mutex());
    if (!entry->results) {
      auto& layouts = entry->results.emplace();
      std::vector<Layout> defined;
      for (const auto& [tensor, data] : adopted) {
        if (data) defined.push_back(layout_of(tensor));
        layouts.push_back(data ? std::optional(defined.back()) : std::nullopt);
      }
      entry->work_ns = estimated_ns(call, defined);
      entry->saved_ns = saved_ns(call, entry->work_ns);
    }
    auto is_as_before = [](const auto& result, const std::optional<Layout>& before) {
      return !result.second || (before && result.first.sizes().equals(before->sizes));
    };
    bool has_other_sizes = !std::ranges::equal(adopted, *entry->results, is_as_before);
    for (auto& [tensor, data] : adopted) {
      if (has_other_sizes) logged.layouts.push_back(data ? layout_of(tensor) : Layout{});
      logged.results.push_back(data ? logged_index(cell_of(tensor)) : -1);
      if (!data || !tensor.numel()) continue;
      Cell& cell = cell_of(tensor);
      cell.layout = {data->dtype, data->sizes, data->strides};
      cell.is_gradient = logged.phase != Phase::kForward;
      data->segment = step_trace().segment;
      data->is_exact = views.is_exact;
      exchange_data(cell, std::move(data));
    }
    // Another thread may have ended the segment meanwhile.
    if (views.is_of_this_segment() && logged.results.size() == entry->results->size()) {
      log_dispatched(std::move(logged));
      current_log().spent_ns += end_ns - start_ns;
      current_log().waited_ns += waited_ns;
    }
    if (is_log_full()) ended = end_segment(/*wanted=*/false);
  }
  sample(tracing, kernel_start - start_ns - waited_ns, end_ns);
  torch::jit::drop(*stack, count);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
  if (ended) host::segment_ended(std::move(ended));
  return true;
}

bool share_eagerly(const at::Tensor& to, const at::Tensor& from) {
  std::lock_guard lock(trace_mutex());
  Cell &target = checked_cell(to), &source = checked_cell(from);
  if (!source.is_whole(geometry_of(from)) || !covers(geometry_of(to), target.nbytes)) return false;
  const Data* data = source.value.data();
  bool is_logged = data && data->segment == step_trace().segment && !target.is_pending();
  if (!is_logged) return write(to, read(from)), true;
  int32_t index = logged_index(target);
  OpLog& op_log = current_log();
  OpLog::Call& copy = op_log.calls.emplace_back();
  copy.operands = {{index}, {logged_index(source)}};
  copy.phase = phase();
  op_log.shared.insert(op_log.shared.end(), {layout_of(to), source.layout});
  write(to, source.value);
  keep_in_log(target, index);
  return true;
}

std::optional<at::Tensor> read_eagerly(const at::Tensor& tensor) {
  static Metric &time = metric("TransferFromDeviceTime"), &volume = metric("InboundData");
  if (!interprets() || runs_in_flight || is_watched) return std::nullopt;
  int64_t start_ns = now_ns();
  at::Tensor cpu_view;
  std::shared_ptr<OpLog> ended;
  {
    OnHost on_host;
    std::lock_guard lock(trace_mutex());
    Cell& cell = checked_cell(tensor);
    if (!cell.value || step_trace().late_checks()) return std::nullopt;
    const c10::Storage* bytes = bytes_on_host(cell, geometry_of(tensor), false);
    if (!bytes) return std::nullopt;
    cpu_view = tensor_over(*bytes, geometry_of(tensor));
    if (cell.value.data()->segment == step_trace().segment) {
      if (!step_trace().cells.empty()) return std::nullopt;  // The read is a cut.
      ended = end_segment(/*wanted=*/false);
      ++eager_reads;
    }
  }
  if (int64_t end_ns = now_ns(); !is_accelerator) {
    sample(time, end_ns - start_ns, end_ns);
    sample(volume, static_cast<int64_t>(tensor.nbytes()), end_ns);
  }
  if (ended) host::segment_ended(std::move(ended));
  return cpu_view;
}

}  // namespace xlaplugin
