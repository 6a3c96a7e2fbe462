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

  // The layouts of the fresh results, as the CPU kernel returned them. Nullopt if undefined.
  std::optional<c10::SmallVector<std::optional<Layout>, 1>> results;
  std::shared_ptr<const Plan> like_kernel;  // The plan, with the strides of `results`.
  bool is_hot = false;                      // Calls are recorded with `like_kernel`.
  bool is_unrecordable = false;
  std::optional<bool> is_small;       // See aten/work.h. Only an accelerator asks.
  int64_t work_ns = 0, saved_ns = 0;  // See aten/work.h. Known with `results`.

  // The segment of its last call, the count of notable segments then (see aten/op_log.cpp), and
  // whether that call came after a long gap.
  uint64_t segment = 0;
  int64_t tick = INT64_MIN / 2;
  bool is_rare = true;

  bool is_planned() const { return plan || like_kernel; }
};

// Makes the entry if there is none. Must not be called under the trace lock.
std::shared_ptr<Entry> entry_of(const c10::OperatorHandle& op, const Policy& policy,
                                c10::ArrayRef<c10::IValue> stack, const Arguments& arguments);

// Asks Python for the plan, and stores it. Must not be called under the trace lock.
std::shared_ptr<const Plan> plan_of(Entry& entry, c10::ArrayRef<c10::IValue> stack);

// Afterwards no call is hot, and each counts as new.
void demote_all();

// Sets `like_kernel` for an entry that has been dispatched eagerly, and returns false if its calls
// cannot be recorded now. Must not be called under the trace lock.
bool prepare_to_record(Entry& entry);

}  // namespace xlaplugin
