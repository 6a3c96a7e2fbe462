// The calls of one segment that ran at once. It shows what repeats, and it can be played again into
// the graph that recording those calls would have made.
#pragma once

#include "aten/memo.h"
#include "trace/cut.h"

namespace xlaplugin {

// Successive calls, none of which is rare: each was also made in one of the latest segments.
struct HotTrace {
  uint64_t hash = 0;
  int32_t calls = 0;  // Recorded ones included.
  int32_t begin = 0;  // Its part of the op_log's `calls`.
  int32_t end = 0;
  int64_t work_ns = 0;  // Of those that ran at once, as aten/work.h estimates it.
};

struct OpLog {
  struct Operand {
    int32_t cell;
    bool conj;
    bool neg;
    int64_t offset;
  };

  struct Call {
    std::shared_ptr<Entry> entry;  // Null for a copy in which two cells come to share a value.
    Scalars scalars;
    c10::SmallVector<Operand, 3> operands;
    c10::SmallVector<int32_t, 2> results;  // Their cells, with -1 for an undefined tensor.
    int32_t site = 0;                      // Known only while Python listens.
    Phase phase;
  };

  // Makes the entries of some calls hot. Must not be called under the trace lock.
  void promote(int32_t begin, int32_t end) const;

  // The graph that computes the final values of `wanted` cells, or with none, that of the whole
  // segment. It has no data, and is for compiling only. Must not be called under the trace lock.
  std::optional<Graph> retrace(const std::vector<std::pair<int32_t, at::Tensor>>& wanted) const;

  std::vector<Call> calls;
  std::vector<Layout> shared;  // For each copy among them, its target's and then its source's.
  std::vector<LoggedCell> cells;
  std::vector<HotTrace> hot_traces;
  HotTrace all;           // Its rare calls too.
  int64_t spent_ns = 0;   // Measured, and so only for reports.
  int64_t waited_ns = 0;  // The part of that in which a call waited for other runs.
  int32_t recorded = 0;
  bool needs_compile = false;
  int32_t first_rare = -1;  // Among `calls`.
};

// These need the trace lock.
OpLog& current_log();
int32_t logged_index(Cell& cell);
void keep_in_log(Cell& cell,
                 int32_t index);  // After a change of the cell that the op_log knows of.
void log_recorded(Entry& entry);
void log_dispatched(OpLog::Call call);
bool is_log_full();

// Whether the segment has enough work in it to be worth a program.
bool is_notable(const HotTrace& stretch);

// Starts the next segment. Gives the op_log of this one if a call in it has run at once, and it is
// notable or `wanted` anyway.
std::shared_ptr<OpLog> end_segment(bool wanted);

}  // namespace xlaplugin
