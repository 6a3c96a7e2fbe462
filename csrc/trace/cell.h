// What an xla storage points to: its current value. Tensors are views of a cell, as on CPU.
#pragma once

#include <optional>

#include "trace/node.h"

namespace xlaplugin {

struct Layout {
  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::DimVector sizes;
  c10::DimVector strides;
};

// Which elements of a storage a tensor addresses, and how it interprets them.
struct Geometry {
  c10::ScalarType dtype;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  int64_t offset = 0;
  bool conj = false;
  bool neg = false;
};

// Whether the view addresses each byte of a storage of this size once, as it is stored.
bool covers(const Geometry& view, size_t nbytes);

// Whether the view is exactly the whole of a value that has this layout.
bool matches(const Geometry& view, const Layout& layout);

inline Geometry whole(const Layout& layout) { return {layout.dtype, layout.sizes, layout.strides}; }
inline Layout layout_of(const Geometry& view) {
  return {view.dtype, c10::DimVector(view.sizes), c10::DimVector(view.strides)};
}
Layout flat(c10::ScalarType dtype, size_t nbytes);

// Records the logical or of two 0-dim bools.
Value either(Value a, Value b);

// The state of a cell when an eagerly dispatched call first used it in this segment.
struct LoggedCell {
  size_t nbytes;
  uint64_t serial = 0;  // `Data::serial` of its value, or 0 for a blank cell.
  Layout layout;
  bool is_gradient = false;
  bool is_current = true;  // The cell is alive, and holds the value that the log gave it.
};

// Every member needs the trace lock, except the destructor, which takes it.
struct Cell {
  explicit Cell(size_t nbytes, bool stands_in = false) : nbytes(nbytes), stands_in(stands_in) {}
  Cell(const Cell&) = delete;
  ~Cell();

  // Both record a node unless `view` is simply the whole of the value.
  Value read(const Geometry& view);
  void write(const Geometry& view, Value written);

  // Holds the same bytes in another layout from now on.
  void retype(const Layout& next);

  // Takes over as many leading bytes of `source` as fit.
  void copy_bytes(Cell& source);

  // Records a node that restores the earlier value if a check before the pending write fails.
  void protect();

  void lay_out(const Geometry& view);  // Sets the layout for the value that `set` will get next.
  void set(Value next);
  bool is_whole(const Geometry& view) const { return value && matches(view, layout); }
  bool is_pending() const { return pending_index >= 0; }

  static inline std::atomic<uint64_t> count = 0;

  const uint64_t number = ++count;  // Cells are numbered in order of creation.
  const size_t nbytes;
  const bool stands_in;  // It stands in for another cell during graph capture: see stand_ins.h.
  Value value;           // Null until the first write; a blank cell reads as zeros.
  Layout layout;         // Where the elements of `value` lie. It covers the storage, without gaps.

  uint64_t born_in = 0;  // `StandIns::id` of the graph capture that created it, if any.

  // Its sharding, as an index into `_runtime/placements.py`'s table. 0 means unmarked.
  int32_t placement = 0;

  // The data that a pending write replaced. The run may build the new value in its buffer.
  Value replaced;
  std::shared_ptr<const Layout> replaced_layout;  // Null if it is still `layout`.

  // A weak reference, which the destructor sets to null. It is created on demand.
  std::shared_ptr<Cell*> handle;

  // The value from before a write that followed a late check. If the check fails, eager would have
  // raised before that write.
  struct Earlier {
    Value failed;  // See `LateChecks`.
    Value value;   // Null for the zeros of a new gradient.
  };
  std::optional<Earlier> earlier;
  bool is_gradient = false;  // A backward pass has made it.

  int64_t pending_index = -1;  // In the step's list of cells.
  uint64_t segment = 0;        // `logged_index` is valid while this equals `Trace::segment`.
  int32_t logged_index = 0;
  uint64_t stamp = 0;  // Scratch space for finding a cell that one call uses twice.

 private:
  void keep_earlier();
};

}  // namespace xlaplugin
