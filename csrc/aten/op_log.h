// The operator log: the calls that one segment has dispatched eagerly. It shows what repeats, and
// it can be retraced into the graph that recording those calls would have made.
#pragma once

#include "aten/memo.h"
#include "trace/cut.h"

namespace xlaplugin {

// Successive calls, none of which is rare: each was also made in one of the latest segments.
struct HotTrace {
  uint64_t hash = 0;
  int32_t calls = 0;  // Recorded ones included.
  int32_t begin = 0;  // Its range in `OpLog::calls`.
  int32_t end = 0;
  int64_t work_ns = 0;   // The work of the eager calls, as aten/work.h estimates it.
  int64_t saved_ns = 0;  // What a program would save of that.
};

struct OpLog {
  struct Operand {
    int32_t cell;
    bool conj = false;
    bool neg = false;
    int64_t offset = 0;
  };

  struct Call {
    std::shared_ptr<Entry> entry;  // Null for a copy in which two cells come to share a value.
    Scalars scalars;
    c10::SmallVector<Operand, 3> operands;
    c10::SmallVector<int32_t, 2> results;  // Their cells, with -1 for an undefined tensor.
    int32_t site = 0;                      // Known only while Python listens.
    Phase phase;
    std::vector<Layout> layouts;  // Of the results, if values have made them unlike the entry's.
  };

  // Makes these calls hot, so that they are recorded. Must not be called under the trace lock.
  void promote(const HotTrace& part) const;

  // Whether promoting `part` would shorten this segment. Its calls would be recorded wherever they
  // occur, and each run of them between eager calls would be a program of its own.
  bool gains_by(const HotTrace& part) const;

  // The graph that computes the final values of `wanted` cells, or with none, that of the whole
  // segment. It has no data, and is for compiling only. With `skips`, the results of a call that
  // cannot be recorded are inputs. Must not be called under the trace lock.
  std::optional<Graph> retrace(const std::vector<std::pair<int32_t, at::Tensor>>& wanted,
                               bool skips) const;

  std::vector<Call> calls;
  std::vector<Layout> shared;  // For each copy in `calls`, the target's layout and the source's.
  std::vector<LoggedCell> cells;
  std::vector<HotTrace> hot_traces;
  HotTrace all;           // The whole segment, rare calls included.
  int64_t spent_ns = 0;   // Measured, and so only for reports.
  int64_t waited_ns = 0;  // The part of that in which a call waited for other runs.
  int32_t recorded = 0;
  bool needs_compile = false;
  int32_t first_rare = -1;  // An index into `calls`.
};

// These need the trace lock.
OpLog& current_log();
int32_t logged_index(Cell& cell);
void keep_in_log(Cell& cell, int32_t index);  // Call it after a write that the log has recorded.
void log_recorded(Entry& entry);
void log_dispatched(OpLog::Call call);
bool is_log_full();

// Starts the next segment. Returns the log of this one if it has dispatched a call eagerly, and
// either has enough work to be worth a program or is `wanted` anyway.
std::shared_ptr<OpLog> end_segment(bool wanted);

}  // namespace xlaplugin
