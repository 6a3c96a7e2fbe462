// The calls of one segment that ran at once. It shows what repeats, and it can be played again into
// the graph that recording those calls would have made.
#pragma once

#include "aten/memo.h"
#include "trace/cut.h"

namespace xlaplugin {

// Successive calls, none of which is rare: each was also made in one of the latest segments.
struct Stretch {
  uint64_t hash = 0;
  int32_t calls = 0;  // Recorded ones included.
  int32_t begin = 0;  // Its part of the tape's `calls`.
  int32_t end = 0;
  int64_t work_ns = 0;  // Of those that ran at once, as aten/work.h estimates it.
};

struct Tape {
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
  void heat(int32_t begin, int32_t end) const;

  // The graph that computes the final values of `wanted` cells, or with none, that of the whole
  // segment. It has no data, and is for compiling only. Must not be called under the trace lock.
  std::optional<Graph> rehearse(const std::vector<std::pair<int32_t, at::Tensor>>& wanted) const;

  std::vector<Call> calls;
  std::vector<Layout> shared;  // For each copy among them, its target's and then its source's.
  std::vector<TapedCell> cells;
  std::vector<Stretch> stretches;
  Stretch all;            // Its rare calls too.
  int64_t spent_ns = 0;   // Measured, and so only for reports.
  int64_t waited_ns = 0;  // The part of that in which a call waited for other runs.
  int32_t recorded = 0;
  bool needs_compile = false;
  int32_t first_rare = -1;  // Among `calls`.
};

// These need the trace lock.
Tape& current_tape();
int32_t taped_index(Cell& cell);
void keep_on_tape(Cell& cell, int32_t index);  // After a change of the cell that the tape knows of.
void tape_recorded(Entry& entry);
void tape_run(Tape::Call call);
bool is_tape_full();

// Whether the segment has enough work in it to be worth a program.
bool is_notable(const Stretch& stretch);

// Starts the next segment. Gives the tape of this one if a call in it has run at once, and it is
// notable or `wanted` anyway.
std::shared_ptr<Tape> end_segment(bool wanted);

}  // namespace xlaplugin
