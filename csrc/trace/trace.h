// What has been recorded since the last cut.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "trace/cell.h"

namespace xlaplugin {

// Guards every cell, node and trace. Whoever holds it must not take the GIL or drop an xla tensor.
std::mutex& trace_mutex();

class StandIns;

// A call's role in autograd. `kAccumulating` includes the hooks that run after accumulation.
enum class Phase : uint8_t { kForward, kDifferentiating, kAccumulating };
Phase phase();

// The checks that one thread has left to the step's program. Threads do not stop each other.
struct LateChecks {
  Value failed;          // A 0-dim bool: whether any of the checks has failed.
  int64_t position = 0;  // The position of the latest check's node.
};

struct Trace {
  Value add(std::shared_ptr<const Signature> signature, Values operands, Scalars scalars = {});

  // The number of nodes in each piece of a trace that is too long for one program, otherwise 0.
  int64_t piece_length() const;

  // Whether a loop that never cuts has recorded or uploaded enough to need a cut now.
  bool is_full();

  // The late checks of the calling thread, or null.
  LateChecks* late_checks();
  void add_late_check(Value failed);

  void clear();

  std::vector<int32_t> ids;  // The signature of each node, dead ones included.
  std::vector<Cell*> cells;  // Live cells whose value is pending.
  std::vector<c10::intrusive_ptr<Node>> effects;
  std::unordered_map<int32_t, LateChecks> checks_by_thread;
  size_t uploaded_bytes = 0;
  size_t limit = kMaxNodes;
  bool continued = false;  // The last cut came from the limit, so this is more of a long loop.
  bool eager = false;      // Cut after every operator.

  bool needs_compile = false;  // It has a node that must be compiled, not interpreted.
  bool has_replay = false;     // It replays a captured graph, so the user expects a program.
  bool has_collective = false;

  uint64_t older_cells = 0;    // While tracing: how many cells existed when tracing began.
  bool reads_outside = false;  // One of those cells has been read.

  std::optional<Phase> phase;     // Overrides autograd's phase during a retrace.
  StandIns* stand_ins = nullptr;  // Set while this trace captures a graph.

  // A segment lasts from one step end, or read of a new value, to the next. See aten/op_log.h.
  uint64_t segment = 1;
  std::vector<LoggedCell> logged;

  // Uploads stay on the host until a sharding says where they go. Read without the lock.
  std::atomic<bool> sharded{false};

  static constexpr size_t kMaxNodes = 1 << 16;
  static constexpr size_t kMaxUploadedBytes = size_t{2} << 30;
};

// The trace of the step that all threads share.
Trace& shared_step();

// The shared step, unless this thread has an `OwnStep`.
Trace& step_trace();

// Tracing sends one thread's nodes to a trace of their own, to be lowered as a unit and never run
// by themselves. Calls nest.
void begin_tracing();
void end_tracing();
bool is_tracing();

// While this lives, the thread has a step of its own. It must touch only cells that were made for
// it, and drop them before the end. With stand-ins it serves a graph capture, and without them a
// retrace: see aten/op_log.h.
class OwnStep {
 public:
  explicit OwnStep(StandIns* stand_ins = nullptr);
  OwnStep(const OwnStep&) = delete;
  ~OwnStep();

 private:
  Trace trace_;
  Trace* outer_;
};
bool has_own_step();
bool is_retracing();

// This thread's innermost trace from `begin_tracing`, or else the step's trace.
Trace& current_trace();

}  // namespace xlaplugin
