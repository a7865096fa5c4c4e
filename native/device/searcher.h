// What a backend does for a search: find the best rows for a few queries.
#pragma once

#include <functional>
#include <optional>

#include "device/hash_index.h"
#include "device/ranking.h"
#include "device/views.h"
#include "memory/memory.h"

namespace hotrows {

inline constexpr uint32_t kMaxNeighbours = 1024;

// The rows that a search goes through. A place is a cell of a keyed table's index, since nothing
// leads from a slot to its key, and a slot of a dense table.
struct ScanRange {
  RowsView rows;
  const IndexCell* cells;  // Null in a dense table.
  uint64_t first, last;

  // Its tenant is 0 if the place has no row.
  struct KeyAndSlot {
    int64_t key;
    uint64_t slot_plus_one;
  };
  HOTROWS_HOST_DEVICE KeyAndSlot at(uint64_t position) const {
    if (position >= last) return {0, 0};
    if (!cells) return {static_cast<int64_t>(position), position + 1};
    const IndexCell cell = cells[position];
    return {cell.key, cell.slot_plus_one};
  }
};

// The keys that each query leaves out.
struct Exclusions {
  const int64_t* keys = nullptr;      // Each query's are sorted.
  const uint32_t* offsets = nullptr;  // Null if there are no keys.

  HOTROWS_HOST_DEVICE bool has(uint32_t query, int64_t key) const {
    if (!offsets) return false;
    for (uint32_t low = offsets[query], high = offsets[query + 1]; low < high;) {
      const uint32_t middle = low + (high - low) / 2;
      const int64_t there = keys[middle];
      if (there == key) return true;
      there < key ? low = middle + 1 : high = middle;
    }
    return false;
  }
};

// One pass over a table. Its arrays are in staging memory; the queries may be on the device.
struct Sweep {
  static constexpr uint32_t kMostQueries = 64;
  // The one more shows whether the last place is tied.
  static constexpr uint32_t kMostHits = kMaxNeighbours + 1;

  ScanRange range;
  bool on_host;
  Ranking ranking;
  const void* queries;
  DType dtype;  // Of the queries.
  uint32_t count, k;
  Exclusions exclusions;  // Its offsets start at 0.
  Hit* hits;              // k for each query, best first.
  uint32_t* counts;
  // Called every few milliseconds, on the caller's thread. It throws to end the sweep.
  std::function<void()> check_time;
};

// For one thread at a time. Calls block, and run beside the Executor's streams, below them in
// priority. A row's merit for a query depends on nothing else in the sweep.
class Searcher {
 public:
  virtual ~Searcher() = default;

  // Memory on the device that a read may put queries in. Throws OutOfMemory.
  virtual Memory borrow(size_t bytes) = 0;
  // Returns the first query that is not finite, if there is one; the hits mean nothing then.
  virtual std::optional<uint32_t> sweep(const Sweep& sweep) = 0;
};

}  // namespace hotrows
