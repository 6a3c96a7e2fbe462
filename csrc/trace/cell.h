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

// Whether the view is all of a value that lies as `layout` says.
bool matches(const Geometry& view, const Layout& layout);

inline Geometry whole(const Layout& layout) { return {layout.dtype, layout.sizes, layout.strides}; }
Layout flat(c10::ScalarType dtype, size_t nbytes);

// Records the logical or of two 0-dim bools.
Value either(Value a, Value b);

// A cell as a op_log knows it: as it was when a call that ran at once first used it.
struct LoggedCell {
  size_t nbytes;
  uint64_t serial = 0;  // Of its data. A blank cell has 0.
  Layout layout;
  bool is_gradient = false;
  bool is_current = true;  // The cell is alive, and holds what the op_log says.
};

// Every member needs the trace lock, except the destructor, which takes it.
struct Cell {
  explicit Cell(size_t nbytes, bool stands_in = false) : nbytes(nbytes), stands_in(stands_in) {}
  Cell(const Cell&) = delete;
  ~Cell();

  // Either records a node when `view` is not simply the whole of the value.
  Value read(const Geometry& view);
  void write(const Geometry& view, Value written);

  // Holds the same bytes in another layout from now on.
  void retype(const Layout& next);

  // Takes over as many leading bytes of `source` as fit.
  void copy_bytes(Cell& source);

  // Makes the pending value give way to the earlier one if a check before its write fails.
  void protect();

  void lay_out(const Geometry& view);  // Comes before `set`, for a value that lies in that way.
  void set(Value next);
  bool is_whole(const Geometry& view) const;  // Whether reading `view` gives `value` itself.
  bool is_pending() const { return pending_index >= 0; }

  static inline std::atomic<uint64_t> count = 0;

  const uint64_t number = ++count;  // In the order of their making.
  const size_t nbytes;
  const bool stands_in;  // For another cell: see stand_ins.h.
  Value value;           // Null until the first write; a blank cell reads as zeros.
  Layout layout;         // Where the elements of `value` lie. It covers the storage, without gaps.

  uint64_t born_in = 0;  // The id of the stand-ins of the capture in which it was made, if any.

  // How its values are spread over devices, as an index into `_runtime.placements`. 0 is no mark.
  int32_t placement = 0;

  // The data that a pending write replaced. The run may build the new value in its buffer.
  Value replaced;
  std::shared_ptr<const Layout> replaced_layout;  // Null if it is still `layout`.

  // For those who may outlive the cell, which then empties it. Made by the first to ask.
  std::shared_ptr<Cell*> handle;

  // What it held before it was overwritten after a late check, where eager would have stopped.
  struct Earlier {
    Value failed;  // See `LateChecks`.
    Value value;   // Null for the zeros of a new gradient.
  };
  std::optional<Earlier> earlier;
  bool is_gradient = false;  // A backward pass has made it.

  int64_t pending_index = -1;  // In the step's list of cells.
  uint64_t segment = 0;        // If it is the step's present one, `logged_index` is valid.
  int32_t logged_index = 0;
  uint64_t stamp = 0;  // Scratch space, to find a cell that one call uses twice.

 private:
  void keep_earlier();
};

}  // namespace xlaplugin
