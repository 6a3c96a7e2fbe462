#include "aten/pieces.h"

#include "aten/description.h"

namespace xlaplugin {
namespace {

// See `signature_of` in trace/cell.cpp.
Layout next_layout(const int64_t*& word) {
  auto dtype = static_cast<c10::ScalarType>(*word++);
  const int64_t* sizes = word + 1;
  const int64_t* strides = sizes + *word;
  word = strides + *word;
  return {dtype, {sizes, strides}, {strides, word}};
}

Layout result_of(const Signature& signature, size_t index) {
  const Plan* plan = signature.plan.get();
  if (!plan) {
    auto [view, base] = layouts_of(signature);
    return signature.access[0] == kWrite ? base : view;
  }
  if (index < plan->fresh.size()) return plan->fresh[index];
  if ((index -= plan->fresh.size()) >= plan->writes.size()) return {c10::kBool, {}, {}};
  const Plan::Write& write = plan->writes[index];
  return write.resize.value_or(plan->description->operands[write.operand]);
}

class Splitter {
 public:
  Splitter(const Graph& graph, c10::ArrayRef<int32_t> starts)
      : graph_(graph), decoded_(graph), last_readers_(graph.inputs.size()) {
    for (size_t index = 0, piece = 0; index < decoded_.nodes.size(); ++index) {
      piece += piece < starts.size() && static_cast<size_t>(starts[piece]) == index;
      const Instruction& node = decoded_.nodes[index];
      for (int32_t operand : node.operands) {
        if (operand < 0) {
          last_readers_[~operand] = piece;
        } else if (Made& made = values_[operand]; made.piece != piece && !made.data) {
          Layout layout = result_of(*made.signature, made.index);
          made.data = c10::make_intrusive<Data>(layout.dtype, layout.sizes);
        }
      }
      for (int32_t i = 0; i < node.signature->results; ++i) {
        values_.push_back({node.signature.get(), i, piece, {}});
      }
    }
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      values_[decoded_.outputs[i]].data = graph.outputs[i];
    }
  }

  // The next piece, whose nodes end at `end`.
  Graph next(size_t end) {
    Graph piece;
    piece.needs_compile = graph_.needs_compile;
    piece.has_replay = graph_.has_replay;
    piece.key.push_back(static_cast<int32_t>(end - node_));
    inputs_.clear();
    int32_t base = value_;
    for (; node_ < end; ++node_) {
      const Instruction& node = decoded_.nodes[node_];
      piece.key.push_back(node.signature->id);
      piece.signatures.push_back(node.signature);
      piece.sites.push_back(graph_.sites[node_]);
      if (node.signature->effects) piece.threads.push_back(graph_.threads[effect_++]);
      piece.scalars.insert(piece.scalars.end(), node.scalars.begin(), node.scalars.end());
      for (int32_t operand : node.operands) {
        piece.key.push_back(operand >= base ? operand - base : ~input(piece, operand));
      }
      value_ += node.signature->results;
    }
    close(piece, base);
    note_overwrites(piece);
    ++piece_;
    return piece;
  }

 private:
  struct Made {
    const Signature* signature;
    int32_t index;
    size_t piece;
    c10::intrusive_ptr<Data> data;  // Null unless a cell or a later piece needs it.
  };

  int32_t input(Graph& piece, int32_t operand) {
    auto [place, is_new] = inputs_.try_emplace(operand, piece.inputs.size());
    if (is_new)
      piece.inputs.push_back(operand < 0 ? graph_.inputs[~operand] : values_[operand].data);
    return place->second;
  }

  void close(Graph& piece, int32_t base) {
    std::vector<int32_t> outputs, donated;
    auto add_output = [&](int32_t value) {
      Data& data = *piece.outputs.emplace_back(values_[value].data);
      data.outcome = piece.outcome;
      data.output = static_cast<int32_t>(outputs.size());
      outputs.push_back(value - base);
    };
    // An input can give its buffer only to the last piece that reads it.
    std::vector<std::pair<int32_t, int32_t>> offers;
    for (size_t i = 0; i < decoded_.donated.size(); ++i) {
      int32_t old = decoded_.donated[i], value = decoded_.outputs[i];
      if (last_readers_[old] == piece_ && values_[value].piece == piece_) {
        offers.emplace_back(inputs_.at(~old), value);
      }
    }
    std::ranges::sort(offers);
    for (auto [old, value] : offers) donated.push_back(old), add_output(value);
    for (int32_t value = base; value < value_; ++value) {
      if (values_[value].data && values_[value].data->outcome != piece.outcome) add_output(value);
    }
    append_list(piece, outputs);
    append_list(piece, donated);
  }

  void note_overwrites(Graph& piece) {
    for (Overwrite each : graph_.overwrites) {
      const Made& made = values_[decoded_.outputs[each.output]];
      if (made.piece != piece_) continue;
      each.output = made.data->output;
      if (each.input >= 0) {
        auto found = inputs_.find(~each.input);
        if (found == inputs_.end()) each.data = graph_.inputs[each.input];
        each.input = found == inputs_.end() ? -1 : found->second;
      }
      piece.overwrites.push_back(std::move(each));
    }
  }

  const Graph& graph_;
  const Decoded decoded_;
  std::vector<size_t> last_readers_;  // For each input, the last piece that reads it.
  std::vector<Made> values_;
  std::unordered_map<int32_t, int32_t> inputs_;  // The open piece's, by their names in `graph_`.
  size_t piece_ = 0, node_ = 0, effect_ = 0;
  int32_t value_ = 0;
};

}  // namespace

Decoded::Decoded(const Graph& graph) {
  const int32_t* word = graph.key.data() + 1;
  const int64_t* scalar = graph.scalars.data();
  nodes.reserve(graph.signatures.size());
  for (const auto& signature : graph.signatures) {
    const Plan* plan = signature->plan.get();
    int64_t kind = plan ? -1 : signature->access[0];
    size_t operands = plan ? plan->reads.size() : kind == kEither ? 2 : kind;
    size_t scalars = plan ? plan->description->first_scalars.size() + plan->random
                          : kind == kRead || kind == kWrite;
    nodes.push_back({signature, {word + 1, operands}, {scalar, scalars}});
    word += 1 + operands;
    scalar += scalars;
    values += signature->results;
  }
  outputs = {word + 1, static_cast<size_t>(*word)};
  word += 1 + *word;
  donated = {word + 1, static_cast<size_t>(*word)};
}

std::pair<Layout, Layout> layouts_of(const Signature& access) {
  const int64_t* word = access.access.data() + 4;
  Layout view = next_layout(word);
  return {view, word == access.access.end() ? view : next_layout(word)};
}

std::vector<Graph> split(const Graph& graph, c10::ArrayRef<int32_t> starts) {
  Splitter splitter(graph, starts);
  std::vector<Graph> pieces;
  for (int32_t start : starts) pieces.push_back(splitter.next(start));
  pieces.push_back(splitter.next(graph.signatures.size()));
  return pieces;
}

}  // namespace xlaplugin
