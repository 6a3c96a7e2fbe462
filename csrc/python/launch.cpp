// Cut graphs as Python sees them.
#include <c10/util/accumulate.h>

#include <set>

#include "aten/eager_dispatch.h"
#include "aten/on_host.h"
#include "aten/pieces.h"
#include "aten/tensors.h"
#include "aten/work.h"
#include "interpreter/interpreter.h"
#include "python/bindings.h"

namespace xlaplugin {
namespace {

// Where to look for the error of a value, without keeping its buffer alive.
struct Origin {
  std::shared_ptr<Outcome> outcome;
  int32_t output;

  // The error, or None. An output that failed a check but has a value raises only `for_read`.
  py::object error(bool for_read = false) const {
    if (!outcome || outcome->empty()) return py::none();
    auto found = outcome->find(output);
    if (found == outcome->end() || (found->second.has_value && !for_read)) return py::none();
    return borrow(found->second.error);
  }
};

void drop_host(Data& data) {
  c10::Storage dropped;
  std::lock_guard lock(trace_mutex());
  bounds_of({c10::intrusive_ptr<Data>::reclaim_copy(&data), 0});
  std::swap(dropped, data.host);
}

// The shapes in which a bucket's program takes its inputs and gives its outputs. Empty if exact.
struct Padding {
  std::vector<std::vector<int64_t>> inputs, outputs;
};

py::object resized(const py::object& array, const Data& data, c10::IntArrayRef padded) {
  auto as_tuple = [](c10::IntArrayRef ints) { return py::tuple(py::cast(ints.vec())); };
  return bridge.attr("resized")(array, as_tuple(data.sizes),
                                as_tuple(padded.empty() ? data.sizes : padded));
}

// Gives the value's buffer another padding, or none.
void repad(Data& data, c10::IntArrayRef padded) {
  if (!data.buffer || padded.equals(data.padded)) return;
  if (data.host && !step_trace().sharded) {
    data.buffer = {};
    data.member = -1;
    data.padded.clear();
  } else {
    data.buffer = keep(resized(buffer_of(data), data, padded));
    data.padded.assign(padded.begin(), padded.end());
  }
}

py::object argument(Data& data, c10::IntArrayRef padded) {
  if (data.placeholder >= 0) return py::int_(data.placeholder);
  repad(data, padded);
  if (data.buffer) {
    // A buffer is not donated while the host has a view of it.
    if (data.host && !data.holders) {
      drop_host(data);
      release_queued();
    }
    return buffer_of(data);
  }
  py::object snapshot = snapshot_of(data);
  if (!padded.empty()) snapshot = resized(snapshot, data, padded);
  if (!std::exchange(data.sent, true) || !data.holders) {
    return data.counted ? snapshot : bridge.attr("send")(snapshot);
  }
  // A second use suggests many more, so now it gets a buffer of its own.
  data.buffer = keep(bridge.attr("upload")(snapshot, 0, !data.counted));
  data.padded.assign(padded.begin(), padded.end());
  // Calls on a small constant must stay on the host, or the step's graph would change.
  if (!is_accelerator || !interprets() || data.host.nbytes() >= kLargeBytes) drop_host(data);
  return borrow(data.buffer);
}

using PackedBuffers = std::vector<std::pair<py::object, std::vector<int32_t>>>;

// One graph on its way through the executor.
class Launch {
 public:
  explicit Launch(Graph cut) : graph(std::move(cut)) {
    for (const auto& input : graph.inputs) origins_.push_back({input->outcome, input->output});
  }

  // Always the same object, so that Python hashes it once.
  py::object key() {
    if (!key_) {
      key_ = keep(py::bytes(reinterpret_cast<const char*>(graph.key.data()),
                            graph.key.size() * sizeof(int32_t)));
    }
    return borrow(key_);
  }

  py::array_t<int64_t> scalars() const {
    return py::array_t<int64_t>(static_cast<py::ssize_t>(graph.scalars.size()),
                                graph.scalars.data());
  }

  py::list signatures() const {
    py::list all;
    for (const auto& each : graph.signatures) all.append(std::const_pointer_cast<Signature>(each));
    return all;
  }

  std::shared_ptr<Signature> signature(size_t node) const {
    return std::const_pointer_cast<Signature>(graph.signatures.at(node));
  }

  // Each node's id, the key without those ids, and where each node's scalars start.
  py::tuple structure() const {
    std::vector<int32_t> ids, wiring = graph.key, scalars;
    for (const Instruction& node : Decoded(graph).nodes) {
      ids.push_back(std::exchange(wiring[node.operands.data() - graph.key.data() - 1], 0));
      scalars.push_back(static_cast<int32_t>(node.scalars.data() - graph.scalars.data()));
    }
    scalars.push_back(static_cast<int32_t>(graph.scalars.size()));
    auto array = [](const auto& ints) { return py::array_t<int32_t>(ints.size(), ints.data()); };
    py::bytes text(reinterpret_cast<const char*>(wiring.data()), wiring.size() * sizeof(int32_t));
    return py::make_tuple(array(ids), text, array(scalars));
  }

  // The pieces take the place of this launch, which must not be run.
  std::vector<Launch> split(const std::vector<int32_t>& starts) {
    std::vector<Launch> pieces;
    for (Graph& piece : xlaplugin::split(graph, starts)) pieces.emplace_back(std::move(piece));
    release();
    return pieces;
  }

  // Whether the host may run it for an accelerator.
  bool is_small() const {
    size_t fetched = 0;
    for (const auto& data : graph.inputs) {
      size_t bytes = c10::multiply_integers(data->sizes) * c10::elementSize(data->dtype);
      if (bytes >= kLargeBytes || (!data->host && (fetched += bytes) >= kLargeBytes)) return false;
    }
    return std::ranges::all_of(graph.signatures, [](const auto& each) {
      if (const Plan* plan = each->plan.get()) {
        return plan->description->may_run() && xlaplugin::is_small(*plan->description, plan->fresh);
      }
      auto [view, base] = layouts_of(*each);
      return c10::multiply_integers(view.sizes) * c10::elementSize(view.dtype) < kLargeBytes;
    });
  }

  // The shape of each input's buffer, or none if that has no padding.
  std::vector<std::vector<int64_t>> paddings() const {
    std::vector<std::vector<int64_t>> shapes;
    for (const auto& data : graph.inputs) shapes.push_back(c10::IntArrayRef(data->padded).vec());
    return shapes;
  }

  void pad(std::shared_ptr<Padding> padding) { padding_ = std::move(padding); }

  int64_t work_ns() const {
    int64_t total = 0;
    for (const auto& each : graph.signatures) total += each->plan ? each->plan->work_ns : 0;
    return total;
  }

  int64_t saved_ns() const {
    int64_t total = 0;
    for (const auto& each : graph.signatures) {
      if (const auto& plan = each->plan)
        total += xlaplugin::saved_ns(*plan->description, plan->work_ns);
    }
    return total;
  }

  // Each input is a device buffer, a NumPy array, None if poisoned, or a placeholder's index.
  py::list inputs() {
    py::list inputs(graph.inputs.size());
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      inputs[i] = origins_[i].error().is_none() ? input(i) : py::none();
    }
    return inputs;
  }

  // The array of the packed buffer that holds just these inputs, and then the other inputs. None if
  // there is no such buffer, or an input is poisoned.
  py::object packed_inputs(const std::vector<int32_t>& members) {
    const PyRef& buffer = graph.inputs.at(members.at(0))->buffer;
    for (int32_t member = 0; int32_t index : members) {
      const Data& data = *graph.inputs.at(index);
      if (data.member != member++ || data.buffer.get() != buffer.get()) return py::none();
      if (!padding_of(index).equals(data.padded)) return py::none();
    }
    if (py::len(borrow(buffer)) != members.size() || !input_errors().empty()) return py::none();
    py::list inputs;
    inputs.append(borrow(buffer).attr("array"));
    for (int32_t i = 0; i < std::ssize(graph.inputs); ++i) {
      if (!std::ranges::binary_search(members, i)) inputs.append(input(i));
    }
    return inputs;
  }

  // The index, placement and shape of each output that has a sharding mark.
  py::list placements() const {
    py::list marked;
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      const Data& data = *graph.outputs[i];
      if (!data.placement) continue;
      marked.append(py::make_tuple(i, data.placement, c10::IntArrayRef(data.sizes).vec()));
    }
    return marked;
  }

  // Stores the new buffer of an input that had to be moved, so that it is moved only once.
  void replace_input(size_t index, const py::object& buffer) {
    Data& data = *graph.inputs.at(index);
    data.buffer = keep(buffer);
    drop_host(data);
  }

  // Gives the outputs their values with no program. The runs before it must have finished.
  bool interpret() {
    if (!std::ranges::all_of(graph.inputs, [](const auto& data) { return view_buffer(*data); }))
      return false;
    forget_unread();
    std::vector<c10::intrusive_ptr<Data>> results;
    {
      py::gil_scoped_release no_gil;
      auto outputs = xlaplugin::interpret(graph);
      if (!outputs) return false;
      OnHost on_host;
      for (at::Tensor& output : *outputs) results.push_back(data_of(std::move(output)));
    }
    {
      std::lock_guard lock(trace_mutex());
      for (size_t i = 0; i < results.size(); ++i) {
        at::Tensor tensor = tensor_of(*results[i]);
        results[i].reset();
        hold(*graph.outputs[i], std::move(tensor));
      }
    }
    release();
    return true;
  }

  // Each packed buffer comes with the outputs that are its members, and `buffers` has the others.
  void resolve(const py::sequence& buffers, const PackedBuffers& packed) {
    runs_in_flight = true;
    for (size_t i = 0; padding_ && i < graph.outputs.size(); ++i) {
      graph.outputs[i]->padded = c10::IntArrayRef(padding_->outputs.at(i));
    }
    for (const auto& [buffer, members] : packed) {
      for (int32_t member = 0; int32_t output : members) {
        graph.outputs.at(output)->buffer = keep(buffer);
        graph.outputs[output]->member = member++;
      }
    }
    for (size_t next = 0; const auto& data : graph.outputs) {
      if (data->member < 0) data->buffer = keep(buffers[next++]);
    }
    release();
  }

  // The device's memory that `forget_unread` would free.
  size_t unread_bytes() const {
    size_t total = 0;
    for (const Overwrite& each : graph.overwrites) {
      const Data* data = each.data.get();
      if (data && data->buffer && data->member < 0 && each.data.use_count() == 1) {
        total += c10::multiply_integers(data->sizes) * c10::elementSize(data->dtype);
      }
    }
    return total;
  }

  // Lets go of the values that the graph overwrites without reading them.
  void forget_unread() {
    for (Overwrite& each : graph.overwrites) each.data.reset();
    release_queued();
  }

  // Restores the overwritten cells, except those whose old buffer a failed run has `taken`. Returns
  // the outputs that some other cell or graph still needs.
  std::vector<int32_t> roll_back(const std::set<int32_t>& taken) {
    std::lock_guard lock(trace_mutex());
    for (const Overwrite& each : graph.overwrites) {
      Cell* cell = *each.cell;
      const auto& earlier = each.input < 0 ? each.data : graph.inputs.at(each.input);
      if (!cell || !(earlier || each.is_new_gradient) || taken.contains(each.input)) continue;
      if (cell->value.data() != graph.outputs.at(each.output).get()) continue;
      if (each.layout) cell->layout = *each.layout;
      cell->set({earlier, 0});
    }
    std::vector<int32_t> wanted;
    for (int32_t i = 0; i < std::ssize(graph.outputs); ++i) {
      if (graph.outputs[i].use_count() > 1) wanted.push_back(i);
    }
    return wanted;
  }

  void fail(const py::object& error) {
    for (int32_t i = 0; i < outputs_; ++i) poison(i, error, false);
    release();
  }

  void poison(int32_t output, const py::object& error, bool has_value) {
    graph.outcome->try_emplace(output, Poison{keep(error), has_value});
  }

  py::dict input_errors() const {
    py::dict errors;
    for (size_t i = 0; i < origins_.size(); ++i) {
      if (py::object error = origins_[i].error(); !error.is_none()) errors[py::int_(i)] = error;
    }
    return errors;
  }

  Graph graph;

 private:
  c10::IntArrayRef padding_of(size_t input) const {
    return padding_ ? c10::IntArrayRef(padding_->inputs.at(input)) : c10::IntArrayRef();
  }

  py::object input(size_t index) { return argument(*graph.inputs[index], padding_of(index)); }

  void release() {
    graph.inputs.clear();
    graph.outputs.clear();
    graph.overwrites.clear();
    release_queued();
  }

  PyRef key_;
  std::shared_ptr<const Padding> padding_;
  const int32_t outputs_ = static_cast<int32_t>(graph.outputs.size());
  std::vector<Origin> origins_;
};

// The queue is filled here, because an interrupt in Python between a cut and its bookkeeping would
// leave cells waiting for a run that nobody starts.
void cut(const py::object& queue, bool may_split) {
  std::optional<Graph> graph;
  {
    std::lock_guard lock(trace_mutex());
    graph = cut_step(may_split);
  }
  if (!graph) return;
  if (graph->piece_starts.empty()) return void(queue.attr("append")(Launch(std::move(*graph))));
  for (Graph& piece : split(*graph, graph->piece_starts)) {
    queue.attr("append")(Launch(std::move(piece)));
  }
}

bool needs_cut(const at::Tensor& tensor) {
  std::lock_guard lock(trace_mutex());
  const Data* data = cell_of(tensor).value.data();
  bool is_new = data && data->segment == step_trace().segment;
  return is_new || cell_of(tensor).is_pending();
}

// Returns (buffer or snapshot, None) for a cell that is not pending, or (None, error) if poisoned.
py::tuple contents(const at::Tensor& tensor, bool may_be_padded) {
  Value value = value_of(tensor);
  Data* data = value.data();
  TORCH_INTERNAL_ASSERT(data && data->placeholder < 0);
  py::object error = Origin{data->outcome, data->output}.error(/*for_read=*/true);
  if (!error.is_none()) return py::make_tuple(py::none(), error);
  if (!may_be_padded) repad(*data, {});
  return py::make_tuple(data->buffer ? buffer_of(*data) : snapshot_of(*data), error);
}

// `tensor` must be dense and own its storage, so that the write records nothing.
void set_placeholder(const at::Tensor& tensor, int32_t index) {
  auto data = c10::make_intrusive<Data>(tensor.scalar_type(), tensor.sizes());
  data->placeholder = index;
  std::lock_guard lock(trace_mutex());
  write(tensor, {std::move(data), 0});
}

Launch graph_of(const std::vector<at::Tensor>& results) {
  std::lock_guard lock(trace_mutex());
  std::vector<Value> values;
  for (const at::Tensor& result : results) values.push_back(read(result));
  return Launch(cut_traced(current_trace(), values));
}

// The graph of all that is pending, which stays pending.
Launch pending() {
  std::lock_guard lock(trace_mutex());
  std::vector<Value> values;
  for (const Cell* cell : step_trace().cells) values.push_back(cell->value);
  return Launch(cut_traced(step_trace(), values));
}

}  // namespace

py::object launch_of(Graph graph) { return py::cast(Launch(std::move(graph))); }

void bind_launch(py::module_& module) {
  py::class_<Signature, std::shared_ptr<Signature>>(module, "Signature")
      .def_property_readonly(
          "call", [](const Signature& self) { return self.call ? borrow(self.call) : py::none(); })
      .def_property_readonly("sized_work_ns", sized_work_ns)
      .def_property_readonly("access", [](const Signature& self) {
        return std::vector<int64_t>(self.access.begin(), self.access.end());
      });

  using Shapes = std::vector<std::vector<int64_t>>;
  py::class_<Padding, std::shared_ptr<Padding>>(module, "Padding").def(py::init<Shapes, Shapes>());

  py::class_<Launch>(module, "Launch")
      .def("signature", &Launch::signature)
      .def("structure", &Launch::structure)
      .def("split", &Launch::split)
      .def("paddings", &Launch::paddings)
      .def("pad", &Launch::pad)
      .def_property_readonly("is_small", &Launch::is_small)
      .def_property_readonly("key", &Launch::key)
      .def_property_readonly("scalars", &Launch::scalars)
      .def_property_readonly("sites", [](const Launch& self) { return self.graph.sites; })
      .def("signatures", &Launch::signatures)
      .def_property_readonly("threads", [](const Launch& self) { return self.graph.threads; })
      .def_property_readonly("work_ns", &Launch::work_ns)
      .def_property_readonly("saved_ns", &Launch::saved_ns)
      .def_property_readonly("needs_compile",
                             [](const Launch& self) { return self.graph.needs_compile; })
      .def_property_readonly("has_replay", [](const Launch& self) { return self.graph.has_replay; })
      .def("__len__", [](const Launch& self) { return self.graph.signatures.size(); })
      .def("interpret", &Launch::interpret)
      .def("inputs", &Launch::inputs)
      .def("placements", &Launch::placements)
      .def("replace_input", &Launch::replace_input)
      .def("packed_inputs", &Launch::packed_inputs)
      .def("resolve", &Launch::resolve, py::arg("buffers"), py::arg("packed") = PackedBuffers())
      .def("unread_bytes", &Launch::unread_bytes)
      .def("forget_unread", &Launch::forget_unread)
      .def("roll_back", &Launch::roll_back)
      .def("fail", &Launch::fail)
      .def("poison", &Launch::poison, py::arg("output"), py::arg("error"),
           py::arg("has_value") = false)
      .def("input_errors", &Launch::input_errors);

  module.def("cut", cut);
  module.def("set_eager", [](bool eager) {
    std::lock_guard lock(trace_mutex());
    step_trace().eager = eager;
  });
  module.def("has_late_checks", [] {
    std::lock_guard lock(trace_mutex());
    return step_trace().late_checks() != nullptr;
  });
  module.def("needs_cut", needs_cut);
  module.def("contents", contents);
  module.def("begin_tracing", begin_tracing);
  module.def("end_tracing", end_tracing);
  module.def("is_tracing", is_tracing);
  module.def("is_from_outside", [](const at::Tensor& tensor) {
    return cell_of(tensor).number <= current_trace().older_cells;
  });
  module.def("has_read_outside", [] { return current_trace().reads_outside; });
  module.def("set_placeholder", set_placeholder);
  module.def("graph_of", graph_of);
  module.def("pending", pending);
}

}  // namespace xlaplugin
