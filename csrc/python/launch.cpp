// Cut graphs as Python sees them.
#include <c10/util/accumulate.h>

#include <set>

#include "aten/eager_dispatch.h"
#include "aten/on_host.h"
#include "aten/tensors.h"
#include "interpreter/interpreter.h"
#include "python/bindings.h"
#include "trace/cut.h"

namespace xlaplugin {
namespace {

// Where to look for the error of a value, without keeping its buffer alive.
struct Origin {
  std::shared_ptr<Outcome> outcome;
  int32_t output;

  // Unless it is for a read, only that of an output which has no value.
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

py::object argument(Data& data) {
  if (data.placeholder >= 0) return py::int_(data.placeholder);
  if (data.buffer) {
    // A buffer is not donated while the host has a view of it.
    if (data.host && !data.holders) {
      drop_host(data);
      release_queued();
    }
    return buffer_of(data);
  }
  if (!std::exchange(data.sent, true) || !data.holders) {
    return data.counted ? py::object(snapshot_of(data)) : bridge().attr("send")(snapshot_of(data));
  }
  // A second use suggests many more, so now it gets a buffer of its own.
  data.buffer = keep(bridge().attr("upload")(snapshot_of(data), 0, !data.counted));
  drop_host(data);
  return borrow(data.buffer);
}

using Bundles = std::vector<std::pair<py::object, std::vector<int32_t>>>;

// One graph on its way through the executor.
class Launch {
 public:
  explicit Launch(Graph graph) : graph_(std::move(graph)) {
    for (const auto& input : graph_.inputs) origins_.push_back({input->outcome, input->output});
  }

  // Always the same object, so that Python hashes it once.
  py::object key() {
    if (!key_) {
      key_ = keep(py::bytes(reinterpret_cast<const char*>(graph_.key.data()),
                            graph_.key.size() * sizeof(int32_t)));
    }
    return borrow(key_);
  }

  py::array_t<int64_t> scalars() const {
    return py::array_t<int64_t>(static_cast<py::ssize_t>(graph_.scalars.size()),
                                graph_.scalars.data());
  }

  const std::vector<std::shared_ptr<const Signature>>& signatures() const {
    return graph_.signatures;
  }
  const std::vector<int32_t>& sites() const { return graph_.sites; }
  const std::vector<int32_t>& threads() const { return graph_.threads; }

  int64_t work_ns() const {
    int64_t total = 0;
    for (const auto& each : graph_.signatures) total += each->plan ? each->plan->work_ns : 0;
    return total;
  }

  // A device buffer, a NumPy array, or None for a value that failed. In a capture, a placeholder
  // gives its index.
  py::list inputs() {
    py::list inputs(graph_.inputs.size());
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      inputs[i] = origins_[i].error().is_none() ? argument(*graph_.inputs[i]) : py::none();
    }
    return inputs;
  }

  // The array of the bundle that holds just these inputs, and then the others. None if there is no
  // such bundle, or an input has failed.
  py::object packed_inputs(const std::vector<int32_t>& members) {
    const PyRef& bundle = graph_.inputs.at(members.at(0))->buffer;
    for (int32_t member = 0; int32_t index : members) {
      const Data& data = *graph_.inputs.at(index);
      if (data.member != member++ || data.buffer.get() != bundle.get()) return py::none();
    }
    if (py::len(borrow(bundle)) != members.size() || !input_errors().empty()) return py::none();
    py::list inputs;
    inputs.append(borrow(bundle).attr("array"));
    for (int32_t i = 0; i < std::ssize(graph_.inputs); ++i) {
      if (!std::ranges::binary_search(members, i)) inputs.append(argument(*graph_.inputs[i]));
    }
    return inputs;
  }

  // The mark of each output.
  py::tuple placements() const {
    py::tuple placements(graph_.outputs.size());
    for (size_t i = 0; i < graph_.outputs.size(); ++i) placements[i] = graph_.outputs[i]->placement;
    return placements;
  }

  // Keeps an input that had to be moved where it now is.
  void replace_input(size_t index, const py::object& buffer) {
    Data& data = *graph_.inputs.at(index);
    data.buffer = keep(buffer);
    drop_host(data);
  }

  // Gives the outputs their values with no program. The runs before it must have finished.
  bool interpret() {
    if (!std::ranges::all_of(graph_.inputs, [](const auto& data) { return view_buffer(*data); }))
      return false;
    forget_unread();
    std::vector<c10::intrusive_ptr<Data>> results;
    {
      py::gil_scoped_release no_gil;
      auto outputs = xlaplugin::interpret(graph_);
      if (!outputs) return false;
      OnHost on_host;
      for (at::Tensor& output : *outputs) results.push_back(data_of(std::move(output)));
    }
    {
      std::lock_guard lock(trace_mutex());
      for (size_t i = 0; i < results.size(); ++i) {
        at::Tensor tensor = tensor_of(*results[i]);
        results[i].reset();
        hold(*graph_.outputs[i], std::move(tensor));
      }
    }
    release();
    return true;
  }

  // Each bundle comes with the outputs that are its members, and `buffers` has the others.
  void resolve(const py::sequence& buffers, const Bundles& bundles) {
    set_runs_in_flight(true);
    for (const auto& [bundle, members] : bundles) {
      for (int32_t member = 0; int32_t output : members) {
        graph_.outputs.at(output)->buffer = keep(bundle);
        graph_.outputs[output]->member = member++;
      }
    }
    for (size_t next = 0; const auto& data : graph_.outputs) {
      if (data->member < 0) data->buffer = keep(buffers[next++]);
    }
    release();
  }

  // The device's memory that `forget_unread` would free.
  size_t unread_bytes() const {
    size_t total = 0;
    for (const Overwrite& each : graph_.overwrites) {
      const Data* data = each.data.get();
      if (data && data->buffer && data->member < 0 && each.data.use_count() == 1) {
        total += c10::multiply_integers(data->sizes) * c10::elementSize(data->dtype);
      }
    }
    return total;
  }

  // Lets go of the values that the graph overwrites without reading them.
  void forget_unread() {
    for (Overwrite& each : graph_.overwrites) each.data.reset();
    release_queued();
  }

  // Gives the overwritten cells their values back, but for the inputs that a failed run has taken.
  // Says which outputs some other cell or graph still wants.
  std::vector<int32_t> roll_back(const std::set<int32_t>& taken) {
    std::lock_guard lock(trace_mutex());
    for (const Overwrite& each : graph_.overwrites) {
      Cell* cell = *each.cell;
      const auto& earlier = each.input < 0 ? each.data : graph_.inputs.at(each.input);
      if (!cell || !(earlier || each.is_new_gradient) || taken.contains(each.input)) continue;
      if (cell->value.data() != graph_.outputs.at(each.output).get()) continue;
      if (each.layout) cell->layout = *each.layout;
      cell->set({earlier, 0});
    }
    std::vector<int32_t> wanted;
    for (int32_t i = 0; i < std::ssize(graph_.outputs); ++i) {
      if (graph_.outputs[i].use_count() > 1) wanted.push_back(i);
    }
    return wanted;
  }

  void fail(const py::object& error) {
    for (int32_t i = 0; i < outputs_; ++i) poison(i, error, false);
    release();
  }

  void poison(int32_t output, const py::object& error, bool has_value) {
    graph_.outcome->try_emplace(output, Poison{keep(error), has_value});
  }

  py::dict input_errors() const {
    py::dict errors;
    for (size_t i = 0; i < origins_.size(); ++i) {
      if (py::object error = origins_[i].error(); !error.is_none()) errors[py::int_(i)] = error;
    }
    return errors;
  }

  bool needs_compile() const { return graph_.needs_compile; }
  bool has_replay() const { return graph_.has_replay; }
  size_t size() const { return graph_.signatures.size(); }

 private:
  void release() {
    graph_.inputs.clear();
    graph_.outputs.clear();
    graph_.overwrites.clear();
    release_queued();
  }

  Graph graph_;
  PyRef key_;
  const int32_t outputs_ = static_cast<int32_t>(graph_.outputs.size());
  std::vector<Origin> origins_;
};

// The queue is filled here, because an interrupt in Python between a cut and its bookkeeping would
// leave cells waiting for a run that nobody starts.
void cut(const py::object& queue, bool may_split) {
  std::vector<Graph> graphs;
  {
    std::lock_guard lock(trace_mutex());
    graphs = cut_step(may_split);
  }
  for (Graph& graph : graphs) queue.attr("append")(Launch(std::move(graph)));
}

bool needs_cut(const at::Tensor& tensor) {
  std::lock_guard lock(trace_mutex());
  const Data* data = cell_of(tensor).value.data();
  bool is_new = data && data->segment == step_trace().segment;
  return is_new || cell_of(tensor).is_pending();
}

// The buffer or snapshot in a cell that is not pending, and the error that it holds instead.
py::tuple contents(const at::Tensor& tensor) {
  Value value;
  {
    std::lock_guard lock(trace_mutex());
    value = cell_of(tensor).value;
  }
  Data* data = value.data();
  TORCH_INTERNAL_ASSERT(data && data->placeholder < 0);
  py::object error = Origin{data->outcome, data->output}.error(/*for_read=*/true);
  if (!error.is_none()) return py::make_tuple(py::none(), error);
  return py::make_tuple(data->buffer ? buffer_of(*data) : snapshot_of(*data), error);
}

// `tensor` must be dense and own its storage, so that the write records nothing.
void set_placeholder(const at::Tensor& tensor, int32_t index) {
  auto data = c10::make_intrusive<Data>(tensor.scalar_type(), tensor.sizes());
  data->placeholder = index;
  std::lock_guard lock(trace_mutex());
  write(tensor, {std::move(data), 0});
}

Launch captured(const std::vector<at::Tensor>& results) {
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
      .def_property_readonly("access", [](const Signature& self) {
        return std::vector<int64_t>(self.access.begin(), self.access.end());
      });

  py::class_<Launch>(module, "Launch")
      .def_property_readonly("key", &Launch::key)
      .def_property_readonly("scalars", &Launch::scalars)
      .def_property_readonly("sites", &Launch::sites)
      .def("signatures",
           [](const Launch& self) {
             py::list signatures;
             for (const auto& signature : self.signatures()) {
               signatures.append(std::const_pointer_cast<Signature>(signature));
             }
             return signatures;
           })
      .def_property_readonly("threads", &Launch::threads)
      .def_property_readonly("work_ns", &Launch::work_ns)
      .def_property_readonly("needs_compile", &Launch::needs_compile)
      .def_property_readonly("has_replay", &Launch::has_replay)
      .def("__len__", &Launch::size)
      .def("interpret", &Launch::interpret)
      .def("inputs", &Launch::inputs)
      .def("placements", &Launch::placements)
      .def("replace_input", &Launch::replace_input)
      .def("packed_inputs", &Launch::packed_inputs)
      .def("resolve", &Launch::resolve, py::arg("buffers"), py::arg("bundles") = Bundles())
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
  module.def("end_tracing", [] { end_tracing(); });
  module.def("is_tracing", is_tracing);
  module.def("is_from_outside", [](const at::Tensor& tensor) {
    return cell_of(tensor).number <= current_trace().older_cells;
  });
  module.def("has_read_outside", [] { return current_trace().reads_outside; });
  module.def("set_placeholder", set_placeholder);
  module.def("graph_of", captured);
  module.def("pending", pending);
}

}  // namespace xlaplugin
