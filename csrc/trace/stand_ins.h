// While a thread captures a graph, it sees each cell through a stand-in. So the capture changes no
// tensor, and other threads go on as before.
#pragma once

#include <deque>

#include "trace/cell.h"

namespace xlaplugin {

class StandIns {
 public:
  struct Pair {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::Storage earlier;  // Null for a storage that was made in the capture, and so may die in it.
    std::unique_ptr<Cell> cell;
    Layout layout;  // The layout in which the graph reads `earlier`.
    Value start;    // The value of `earlier`: a placeholder with the index of this pair.
  };

  StandIns() { ++count; }
  StandIns(const StandIns&) = delete;
  ~StandIns() { --count; }

  // A cell that has no value yet is taken to hold elements of `dtype`.
  Cell& of(const c10::Storage& storage, const Cell& real, c10::ScalarType dtype);

  void resize(const c10::Storage& storage, const Cell& real, size_t nbytes);

  const uint64_t id = ++last_id_;
  std::deque<Pair> pairs;

  // The captures in progress on all threads. While there is none, `cell_of` takes a fast path.
  static inline std::atomic<int> count{0};

 private:
  static inline std::atomic<uint64_t> last_id_{0};
  std::unordered_map<const c10::StorageImpl*, Pair*> by_storage_;
};

// Null unless this thread is capturing a graph.
StandIns* current_stand_ins();

}  // namespace xlaplugin
