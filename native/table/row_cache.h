// A table's cache: its memory, and when to refill it.
#pragma once

#include <chrono>

#include "device/backend.h"

namespace hotrows {

class RowCache {
 public:
  // Lays out the largest cache within `budget` bytes, for a table of at most `slots` rows.
  RowCache(size_t budget, size_t row_bytes, uint64_t slots);

  size_t bytes() const { return bytes_; }  // 0 if not even one row fits.
  // Takes `bytes()` of zeros.
  void adopt(Memory memory);
  const CacheView& view() const { return view_; }

  // For the Executor alone. Returns whether a refill is due.
  bool note_reads(const IdCounters& counters);
  // Returns whether this refill should also age the counts.
  bool begin_refill();

 private:
  bool ageing_due() const;

  CacheView view_;
  size_t bytes_ = 0;
  Memory memory_;
  uint64_t line_requests_ = 0, reads_ = 0;  // Since the last refill, and since counts last aged.
  std::chrono::steady_clock::time_point refilled_;
};

}  // namespace hotrows
