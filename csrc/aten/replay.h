// A captured graph. Capturing runs nothing. Each replay adds the same nodes to the step, on the
// values that the captured tensors have by then.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "trace/cut.h"

namespace xlaplugin {

// None of its members may be called under the trace lock.
class Replay {
 public:
  Replay(const Replay&) = delete;
  ~Replay();

  // Call both on the same thread.
  static void begin();
  static std::unique_ptr<Replay> end();

  // Returns false, with nothing done, if the step has checks that have to be cut first.
  bool play() const;

  // For reading only: its inputs have no data.
  Graph graph() const;

  // An upload from pinned memory, which each replay repeats.
  struct Pinned {
    c10::intrusive_ptr<Data> data;
    at::Tensor source;
  };

  // A replay advances each generator from its current offset, by as much as the capture did.
  struct Generator {
    at::Generator source;
    uint64_t start;
    uint64_t advance = 0;
  };

  struct Draw {
    size_t generator;
    uint64_t offset;   // From `Generator::start`.
    int64_t position;  // The position of its node.
  };

 private:
  Replay() = default;

  struct Access {
    c10::Storage storage;
    size_t nbytes = 0;
    Layout layout;
    Value value;
    int32_t placement = 0;
  };

  std::vector<uint64_t> draw_seeds() const;
  std::vector<Value> roots() const;

  std::vector<Access> reads_;  // By the index of the placeholder.
  std::vector<Access> writes_;
  std::vector<c10::intrusive_ptr<Node>> nodes_;  // Each has its index as its position.
  std::vector<c10::intrusive_ptr<Data>> constants_;
  std::vector<Pinned> pinned_;
  std::vector<Generator> generators_;
  std::vector<Draw> draws_;
  bool needs_compile_ = false;
};

// What the recorder tells the capture on its thread.
void note_draw(const std::optional<at::Generator>& generator);  // Call it before the draw.
void note_random_node(const Node& node);
void note_pinned(c10::intrusive_ptr<Data> data, const at::Tensor& source);

}  // namespace xlaplugin
