// This header defines how the CPU backend finds the rows that a read names.
#pragma once

#include "cpu/common/prefetch.h"
#include "device/initial_rows.h"
#include "request/job.h"

namespace hotrows::cpu {

// A `RowFinder` locates the rows of a read's ids, a chunk at a time. It prefetches index cells and
// rows, so that their cache misses overlap.
template <class T>
class RowFinder {
 public:
  explicit RowFinder(const ReadPart& part)
      : op_(*part.op),
        withdrawn_(part.job->withdrawn),
        locator_(op_.locator()),
        row_bytes_(locator_.rows.row_bytes()),
        first_(part.first_id),
        last_(part.first_id),
        end_(part.last_id) {}

  // Returns the row of the id at `position`, or null if the id is skipped. Call this for every
  // position in order. The row is valid until the next call.
  [[gnu::always_inline]] const std::byte* row(uint32_t position) {
    if (position == last_) find_next();
    if (position + kPrefetchDistance < last_) look_ahead(position + kPrefetchDistance);
    const uintptr_t address = addresses_[position - first_];
    if (address != kInitialRow) return reinterpret_cast<const std::byte*>(address);
    if (withdrawn_) return nullptr;  // Even one bag of initial rows can take a second.
    write_initial<T>(initial_, locator_.rows.dim, op_.table->settings().init,
                     op_.seeds()[position]);
    return initial_;
  }

  // Adds this finder's counters to the op's. The additions are atomic, because other threads may be
  // running other parts of the op.
  void report() const {
    if (op_.block_counters.empty()) return;
    IdCounters& sum = op_.block_counters[0];
    std::atomic_ref(sum.absent) += counters_.absent;
    std::atomic_ref(sum.hits) += counters_.hits;
    std::atomic_ref(sum.misses) += counters_.misses;
    std::atomic_ref(sum.new_entries) += counters_.new_entries;
    std::atomic_ref first(sum.first_absent);
    for (uint32_t seen = first; counters_.first_absent < seen;) {
      if (first.compare_exchange_weak(seen, counters_.first_absent)) break;
    }
  }

 private:
  static constexpr uint32_t kChunkIds = 1024;

  [[gnu::always_inline]] void look_ahead(uint32_t position) const {
    const uintptr_t address = addresses_[position - first_];
    if (address > kInitialRow) prefetch(reinterpret_cast<const void*>(address), row_bytes_);
  }

  void find_next() {
    if (op_.indirect()) return find_next_with(locator_);
    // This table has no index and no cache. Passing empty views lets the compiler drop them from
    // the loop.
    find_next_with({locator_.rows, IndexView{}, CacheView{}, locator_.absent_row, false});
  }

  [[gnu::always_inline]] void find_next_with(const RowLocator locator) {
    const Selection selection = op_.selection;
    const int64_t* const keys = op_.keys;
    uint8_t* const found = op_.found;
    const uint32_t first = first_ = last_, last = last_ = std::min(first + kChunkIds, end_);
    IdCounters counters = counters_;
    for (uint32_t i = first; i < last; ++i) {
      if (locator.index.cells && i + kPrefetchDistance < end_)
        prefetch_cell(locator.index, keys[i + kPrefetchDistance]);
      IdOutcome outcome;
      addresses_[i - first] = locator.locate(selection, keys[i], outcome);
      count_outcome(outcome, i, counters);
      if (found) found[i] = outcome.found;
    }
    counters_ = counters;
    for (uint32_t i = first; i < std::min(first + kPrefetchDistance, last); ++i) look_ahead(i);
  }

  const Op& op_;
  const std::atomic<bool>& withdrawn_;
  const RowLocator locator_;
  const size_t row_bytes_;
  uint32_t first_, last_;
  const uint32_t end_;
  IdCounters counters_;
  uintptr_t addresses_[kChunkIds];
  alignas(Int8Scale) std::byte initial_[kMaxDim * sizeof(T) + sizeof(Int8Scale)];
};

}  // namespace hotrows::cpu
