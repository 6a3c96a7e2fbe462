#include "trace/cell.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "trace/trace.h"

namespace xlaplugin {
namespace {

constexpr size_t kMaxAccessSignatures = 1 << 14;

struct Axis {
  int64_t stride;
  int64_t size;
};

// The axes along which a view moves, outermost first.
c10::SmallVector<Axis, 6> axes_of(const Geometry& view) {
  c10::SmallVector<Axis, 6> axes;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] > 1) axes.push_back({view.strides[i], view.sizes[i]});
  }
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
  return axes;
}

// Whether the view is a rectangular block of the storage, once that is reshaped by the view's own
// strides. This depends on the offset, which the lowering may only learn at run time.
bool is_block(const Geometry& view, size_t nbytes) {
  auto outer = static_cast<int64_t>(nbytes / c10::elementSize(view.dtype));
  for (Axis axis : axes_of(view)) {
    if (axis.stride == 0) break;
    if (outer % axis.stride != 0) return false;
    if (view.offset % outer / axis.stride + axis.size > outer / axis.stride) return false;
    outer = axis.stride;
  }
  return true;
}

size_t nbytes_of(const Layout& layout) {
  return c10::multiply_integers(layout.sizes) * c10::elementSize(layout.dtype);
}

void append(Key& key, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  key.append({static_cast<int64_t>(dtype), static_cast<int64_t>(sizes.size())});
  key.append(sizes.begin(), sizes.end());
  for (size_t i = 0; i < sizes.size(); ++i) key.push_back(sizes[i] > 1 ? strides[i] : 0);
}

std::shared_ptr<const Signature> signature_of(Access access, const Geometry& view,
                                              const Layout* base = nullptr) {
  static auto& known = *new std::unordered_map<Key, std::shared_ptr<Signature>, KeyHash>;
  static int32_t last_id = 0;

  Key key{access, view.conj, view.neg, base && is_block(view, nbytes_of(*base))};
  append(key, view.dtype, view.sizes, view.strides);
  if (base) append(key, base->dtype, base->sizes, base->strides);
  if (auto found = known.find(key); found != known.end()) return found->second;

  if (--last_id % static_cast<int32_t>(kMaxAccessSignatures) == 0) {
    std::erase_if(known, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
  auto signature = std::make_shared<Signature>();
  signature->id = last_id;
  signature->access = key;
  signature->keeps_bounds = c10::isIntegralType(view.dtype, /*includeBool=*/false) && !view.neg &&
                            (!base || base->dtype == view.dtype);
  return known[key] = signature;
}

Value blank(const Geometry& view) { return current_trace().add(signature_of(kBlank, view), {}); }

// XLA may change the bits of these while it only moves them: a bool is 0 or 1, and a narrow float
// can pass through float32, which rewrites NaNs. So they never carry the bytes of another dtype.
bool alters_bits(c10::ScalarType dtype) {
  return dtype == c10::ScalarType::Bool || c10::isReducedFloatingType(dtype);
}

// Turns a write through `view` into a write of the same bits as integers.
void as_integers(Geometry& view, Value& written) {
  Layout typed{view.dtype, c10::DimVector(view.sizes), c10::contiguous_strides(view.sizes)};
  Geometry bits = whole(typed);
  bits.dtype = c10::elementSize(view.dtype) == 1 ? c10::ScalarType::Byte : c10::ScalarType::Short;
  written = current_trace().add(signature_of(kRead, bits, &typed), {std::move(written)}, {0});
  view.dtype = bits.dtype;
}

}  // namespace

bool covers(const Geometry& view, size_t nbytes) {
  if (view.offset != 0 || view.conj || view.neg) return false;
  auto axes = axes_of(view);
  int64_t count = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->stride != count) return false;
    count *= axis->size;
  }
  return count * c10::elementSize(view.dtype) == nbytes;
}

bool matches(const Geometry& view, const Layout& layout) {
  if (view.offset != 0 || view.conj || view.neg || view.dtype != layout.dtype) return false;
  if (!view.sizes.equals(layout.sizes)) return false;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] > 1 && view.strides[i] != layout.strides[i]) return false;
  }
  return true;
}

Layout flat(c10::ScalarType dtype, size_t nbytes) {
  if (nbytes % c10::elementSize(dtype) != 0) dtype = c10::ScalarType::Byte;
  return {dtype, {static_cast<int64_t>(nbytes / c10::elementSize(dtype))}, {1}};
}

Value either(Value a, Value b) {
  return step_trace().add(signature_of(kEither, {c10::kBool, {}, {}}),
                          {std::move(a), std::move(b)});
}

Cell::~Cell() {
  std::lock_guard lock(trace_mutex());
  set({});
  if (handle) *handle = nullptr;
}

Value Cell::read(const Geometry& view) {
  if (!value || c10::multiply_integers(view.sizes) == 0) return blank(view);
  // This keeps the gradient of a failed call from optimizers and from other ranks.
  if (earlier && is_gradient && !is_tracing() && phase() != Phase::kDifferentiating) protect();
  Trace& trace = current_trace();
  trace.reads_outside |= number <= trace.older_cells;
  if (matches(view, layout)) return value;
  return trace.add(signature_of(kRead, view, &layout), {value}, {view.offset});
}

void Cell::write(const Geometry& view, Value written) {
  if (c10::multiply_integers(view.sizes) == 0) return;
  if (!is_tracing()) keep_earlier();
  if (covers(view, nbytes)) {
    if (earlier && earlier->value && !matches(view, layout)) {
      earlier->value = step_trace().add(signature_of(kRead, view, &layout), {earlier->value}, {0});
    }
    lay_out(view);
    return set(std::move(written));
  }
  if (!value) {
    layout = flat(view.dtype, nbytes);
    set(blank(whole(layout)));
  }
  Geometry target = view;
  if (view.dtype != layout.dtype) {
    if (alters_bits(layout.dtype)) retype(flat(c10::ScalarType::Byte, nbytes));
    if (alters_bits(view.dtype) && !view.neg) as_integers(target, written);
  }
  set(current_trace().add(signature_of(kWrite, target, &layout), {value, std::move(written)},
                          {view.offset}));
}

void Cell::retype(const Layout& next) { write(whole(next), read(whole(next))); }

void Cell::copy_bytes(Cell& source) {
  if (!source.value) return;
  Layout shared = source.nbytes == nbytes
                      ? source.layout
                      : flat(source.layout.dtype, std::min(nbytes, source.nbytes));
  write(whole(shared), source.read(whole(shared)));
}

void Cell::keep_earlier() {
  if (!value) is_gradient = phase() != Phase::kForward;
  const LateChecks* checks = step_trace().late_checks();
  if (!checks) return;
  // A rank that has sent its gradients takes the step with the others, or it would fall behind.
  if (step_trace().has_collective && !(is_gradient && phase() == Phase::kDifferentiating)) {
    return earlier.reset();
  }
  if (earlier && earlier->failed.node == checks->failed.node) return;
  // Eager would never have made a value that was recorded after the check.
  bool is_older = value ? value.data() || value.node->position < checks->position : is_gradient;
  if (!is_older && !earlier) return;
  protect();
  earlier = {checks->failed, value};
}

void Cell::protect() {
  if (!earlier) return;
  auto [failed, old] = *std::exchange(earlier, std::nullopt);
  value = step_trace().add(signature_of(kRestore, whole(layout)),
                           {std::move(failed), old ? old : blank(whole(layout)), value});
}

void Cell::lay_out(const Geometry& view) {
  if (value && !replaced_layout && !matches(view, layout)) {
    replaced_layout = std::make_shared<const Layout>(layout);
  }
  layout.dtype = view.dtype;
  layout.sizes.assign(view.sizes.begin(), view.sizes.end());
  layout.strides.assign(view.strides.begin(), view.strides.end());
}

void Cell::set(Value next) {
  // A real cell may die while its thread captures a graph.
  Trace& trace = stands_in || is_retracing() ? step_trace() : shared_step();
  auto& cells = trace.cells;
  if (std::exchange(segment, 0) == trace.segment) trace.logged[logged_index].is_current = false;
  bool pending = next && !next.data() && !is_tracing();
  if (Data* data = next.data()) ++data->holders;
  if (Data* data = value.data()) --data->holders;

  if (pending && !is_pending()) {
    pending_index = static_cast<int64_t>(cells.size());
    cells.push_back(this);
    replaced = std::move(value);
  } else if (!pending && is_pending()) {
    cells.back()->pending_index = pending_index;
    cells[pending_index] = cells.back();
    cells.pop_back();
    pending_index = -1;
    replaced = {};
  }
  if (!pending) {
    earlier.reset();
    replaced_layout.reset();
  }
  value = std::move(next);
}

}  // namespace xlaplugin
