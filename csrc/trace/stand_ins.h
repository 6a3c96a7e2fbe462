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
    Layout layout;  // In which the graph reads an earlier storage.
    Value start;    // What it reads there: a placeholder that has the index of this pair.
  };

  StandIns();
  StandIns(const StandIns&) = delete;
  ~StandIns();

  // A cell that has no value yet is taken to hold elements of `dtype`.
  Cell& of(const c10::Storage& storage, const Cell& real, c10::ScalarType dtype);

  void resize(const c10::Storage& storage, const Cell& real, size_t nbytes);

  const uint64_t id;
  std::deque<Pair> pairs;

  // Of all threads. It lets `cell_of` skip the rest.
  static inline std::atomic<int> count{0};

 private:
  std::unordered_map<const c10::StorageImpl*, Pair*> by_storage_;
};

// Null unless this thread is capturing a graph.
StandIns* current_stand_ins();

}  // namespace xlaplugin
