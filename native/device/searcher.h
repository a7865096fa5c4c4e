// This header defines a backend's part of a nearest-neighbour search: finding the best rows for a
// few queries.
#pragma once

#include <optional>

#include "base/checkpoint.h"
#include "device/hash_index.h"
#include "device/ranking.h"
#include "device/views.h"
#include "memory/memory.h"

namespace hotrows {

inline constexpr uint32_t kMaxNeighbours = 1024;

// A `ScanRange` is the range of positions that a search scans. In a dense table, a position is a
// slot. In a keyed table it is a cell of the index, because a slot does not record its key.
struct ScanRange {
  RowsView rows;
  const IndexCell* cells;  // Null in a dense table.
  uint64_t first, last;

  // A `KeyAndSlot` is the content of one position. `slot_plus_one` is 0 if there is no row.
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

// `Exclusions` lists the keys that each query must leave out of its results.
struct Exclusions {
  const int64_t* keys = nullptr;      // The keys of each query are sorted.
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

// A `Sweep` describes one pass over a table for up to kMaxQueries queries. Its arrays are in
// staging memory, except that the queries may be on the device.
struct Sweep {
  static constexpr uint32_t kMaxQueries = 64;
  // The extra hit shows whether the last result is tied with the next row.
  static constexpr uint32_t kMaxHits = kMaxNeighbours + 1;

  ScanRange range;
  bool on_host;
  Ranking ranking;
  const void* queries;
  DType dtype;  // The dtype of the queries.
  uint32_t count, k;
  Exclusions exclusions;  // Its offsets start at 0.
  Hit* hits;              // The output: k hits for each query, best first.
  uint32_t* counts;
  Checkpoint checkpoint;
};

// A `Searcher` runs sweeps on a device, for one thread at a time. Its calls block, and run beside
// the Executor's streams at a lower priority. A row's score for a query does not depend on the
// other rows or queries of the sweep.
class Searcher {
 public:
  virtual ~Searcher() = default;

  // Allocates device memory into which a read can write the queries. Throws OutOfMemory.
  virtual Memory borrow(size_t bytes) = 0;
  // Runs a sweep. If a query is not finite, it returns the first such query, and the hits are
  // meaningless.
  virtual std::optional<uint32_t> sweep(const Sweep& sweep) = 0;
};

}  // namespace hotrows
