// What is known of each kind of call, by its memo key.
#pragma once

#include "aten/description.h"

namespace xlaplugin {

// Guarded by the trace lock.
struct Entry {
  std::shared_ptr<const Description> description;
  const void* recorder = nullptr;
  uint64_t hash = 0;
  std::shared_ptr<const Plan> plan;  // Null until a call has been recorded.

  // Of the fresh results, as the CPU's kernel gave them. An undefined tensor has none.
  std::optional<c10::SmallVector<std::optional<Layout>, 1>> results;
  std::shared_ptr<const Plan> like_kernel;  // The plan, with those strides.
  bool is_hot = false;                      // Its calls are recorded by that, not run at once.
  bool is_unrecordable = false;
  int64_t work_ns = 0;  // See aten/work.h. Known with `results`.

  // When it was last called, by the two clocks of the op_log, and whether that was after a long
  // gap.
  uint64_t segment = 0;
  int64_t tick = INT64_MIN / 2;
  bool is_rare = true;

  bool is_planned() const { return plan || like_kernel; }
};

// Makes the entry if there is none. Must not be called under the trace lock.
std::shared_ptr<Entry> entry_of(const c10::OperatorHandle& op, const Policy& policy,
                                c10::ArrayRef<c10::IValue> stack, const Arguments& arguments);

// Asks Python if need be. Must not be called under the trace lock.
std::shared_ptr<const Plan> plan_of(Entry& entry, c10::ArrayRef<c10::IValue> stack);

// Afterwards no call is hot, and each counts as new.
void demote_all();

// Sets `like_kernel` for an entry whose calls have run at once, and gives false if they cannot be
// recorded now. Must not be called under the trace lock.
bool prepare_to_record(Entry& entry);

}  // namespace xlaplugin
