// This header defines the owner of a host table's cache. device/cache_view.h explains how the cache
// works.
#pragma once

#include <chrono>

#include "device/backend.h"

namespace hotrows {

// A `RowCache` owns the memory behind a `CacheView`, and decides when the cache needs a refill.
class RowCache {
 public:
  // Lays out the largest cache within `budget` bytes, for a table of at most `slots` rows.
  RowCache(size_t budget, size_t row_bytes, uint64_t slots);

  size_t bytes() const { return bytes_; }  // This is 0 if not even one row fits.
  // Takes ownership of `bytes()` bytes of zeroed device memory.
  void adopt(Memory memory);
  const CacheView& view() const { return view_; }

  // Records a read's counters, and returns whether a refill is due. Only the Executor calls this.
  bool note_reads(const IdCounters& counters);
  // Records that a refill starts, and returns whether it should also halve the read counts.
  bool begin_refill();

 private:
  bool ageing_due() const;

  CacheView view_;
  size_t bytes_ = 0;
  Memory memory_;
  // These count slots nominated since the last refill, and reads since the counts were last halved.
  uint64_t line_requests_ = 0, reads_ = 0;
  std::chrono::steady_clock::time_point refilled_;
};

}  // namespace hotrows
