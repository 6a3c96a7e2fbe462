#include "aten/memo.h"

#include <malloc.h>

#include "aten/host.h"
#include "aten/on_host.h"
#include "aten/tensors.h"
#include "trace/trace.h"

namespace xlaplugin {
namespace {

constexpr size_t kMaxPlans = 1 << 14;
constexpr size_t kMinEntriesToSweep = 1 << 11;

// Guarded by the trace lock. Dropping an entry costs no compile: Python keeps each call's id for as
// long as a program uses it.
auto& entries = *new std::unordered_map<Key, std::shared_ptr<Entry>, KeyHash>;
size_t next_sweep = kMinEntriesToSweep;

// Evicts the least recently used half of the entries that have no plan.
void sweep() {
  std::vector<uint64_t> ages;
  for (const auto& [key, entry] : entries) {
    if (!entry->is_planned()) ages.push_back(entry->segment);
  }
  if (entries.size() - ages.size() >= kMaxPlans) entries.clear();
  if (!ages.empty()) {
    auto middle = ages.begin() + ages.size() / 2;
    std::ranges::nth_element(ages, middle);
    std::erase_if(entries, [&](const auto& item) {
      const auto& entry = item.second;  // An OpLog may still hold it.
      return !entry->is_planned() && entry->segment <= *middle && entry.use_count() == 1;
    });
  }
  next_sweep = entries.size() + kMinEntriesToSweep;
  // Entries lie between freed tensors in the heap, and keep malloc from returning that memory.
  malloc_trim(0);
}

// A copy of `plan` whose results have the CPU kernel's strides. Null if the lowering and the kernel
// differ in more than strides.
std::shared_ptr<const Plan> with_strides_of_kernel(const Plan& plan, const Entry& entry) {
  if (plan.is_defined.size() > entry.results->size()) return nullptr;
  auto adjusted = std::make_shared<Plan>(plan);
  for (size_t i = 0, next = 0; i < plan.is_defined.size(); ++i) {
    if (!plan.is_defined[i]) continue;
    Layout& fresh = adjusted->fresh[next++];
    const Layout seen = (*entry.results)[i].value_or(fresh);
    if (seen.dtype != fresh.dtype || seen.sizes != fresh.sizes) return nullptr;
    fresh.strides = seen.strides;
  }
  return adjusted;
}

}  // namespace

std::shared_ptr<Entry> entry_of(const c10::OperatorHandle& op, const Policy& policy,
                                c10::ArrayRef<c10::IValue> stack, const Arguments& arguments) {
  {
    std::lock_guard lock(trace_mutex());
    if (auto found = entries.find(arguments.key); found != entries.end()) return found->second;
  }
  auto entry = std::make_shared<Entry>();
  OnHost on_host;
  entry->description = std::make_shared<Description>(op, policy, stack, arguments);
  entry->recorder = reinterpret_cast<const void*>(arguments.key[0]);
  entry->hash = KeyHash()(arguments.key);
  std::lock_guard lock(trace_mutex());
  if (entries.size() >= next_sweep) sweep();
  return entries.emplace(arguments.key, std::move(entry)).first->second;
}

std::shared_ptr<const Plan> plan_of(Entry& entry, c10::ArrayRef<c10::IValue> stack) {
  TORCH_CHECK(!is_retracing(), "A retrace met a call that has no plan.");
  auto plan = host::plan(entry.description, stack, /*for_interpreter=*/false);
  std::lock_guard lock(trace_mutex());
  return entry.plan = plan;
}

void demote_all() {
  std::lock_guard lock(trace_mutex());
  for (auto& [key, entry] : entries) {
    entry->is_hot = false;
    entry->tick = Entry().tick;
  }
}

bool prepare_to_record(Entry& entry) {
  OnHost below_modes;
  const Description& call = *entry.description;
  std::vector<at::Tensor> blanks;  // Planning looks only at their geometry.
  for (const Layout& layout : call.operands) {
    blanks.push_back(tensor_over(allocate({c10::kByte, {0}, {1}}).storage(), whole(layout)));
  }
  Stack stack = call.arguments(blanks, call.first_scalars, xla_device());
  // The key also has torch's flags, which may have changed since.
  if (KeyHash()(Arguments(entry.recorder, stack, call.policy).key) != entry.hash) return false;
  {
    std::lock_guard lock(trace_mutex());
    if (entry.like_kernel || entry.is_unrecordable) return !entry.is_unrecordable;
  }
  auto plan = host::plan(entry.description, stack, /*for_interpreter=*/true);
  std::lock_guard lock(trace_mutex());
  // A call that waits for its own result gains nothing from a program.
  if (plan->route == Plan::Route::kRecord && !plan->raises_at_call) {
    entry.like_kernel = with_strides_of_kernel(*plan, entry);
  }
  entry.is_unrecordable = !entry.like_kernel;
  return !entry.is_unrecordable;
}

}  // namespace xlaplugin
