// This header defines a table: rows in slots, their optimizer state, and an index from keys to
// slots. A dense table has no index, because its ids are its slots or, on a shard, map to them
// arithmetically.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>

#include "device/optimizer.h"
#include "table/growable_array.h"
#include "table/key_dictionary.h"
#include "table/key_index.h"
#include "table/row_cache.h"

namespace hotrows {

// `TableSettings` holds the properties that are fixed when a table is created.
struct TableSettings {
  uint32_t dim = 0;
  uint64_t num_rows = 0;  // The total over all shards, or 0 for a keyed table.
  bool string_keys = false;
  DType dtype = DType::kFloat32;
  Placement placement = Placement::kDevice;  // This applies to the rows and the optimizer state.
  size_t cache_bytes = 0;
  Init init;
  Optimizer optimizer;
  bool unsigned_keys = false;  // This affects only how keys are ordered.
  Shard shard = {};
};

// `TableCounters` holds a table's statistics, which any thread may read while the table is in use.
struct TableCounters {
  using Count = std::atomic<uint64_t>;
  Count size, steps, saturated_steps, absent, cache_hits, cache_misses;
  Count changed_at;  // The version of the table's last write.
  Count row_bytes, state_bytes, index_bytes;
  std::array<Count, std::size(kOpNames)> rows_by_op;
};

// `TableAccess` records who is using a table, so that the Executor can tell what may start.
struct TableAccess {
  // A `Pause` says which reads may not start.
  enum class Pause : uint8_t { kNone, kLargeReads, kAllReads };

  // While either count is above 0, writes to the table stay in the queue. The Store freezes a table
  // to copy it, and a long read or a search holds it.
  std::atomic<uint32_t> freezes{0}, holds{0};

  // Only the thread that is driving the Executor uses the remaining fields.
  uint32_t running_small_reads = 0, running_large_reads = 0;
  uint32_t large_reads = 0;  // This also counts those that are queued.
  bool in_write_batch = false;
  Pause pause = Pause::kNone;
  // These are the last pass over the queue of writes that found the table frozen or held, and the
  // last that left a write to it in the queue although its tables were free.
  uint64_t blocked_in_scan = 0, skipped_in_scan = 0;
};

// A `CapacityDemand` is the room that a batch of writes needs in a table: slots for new keys, and
// optimizer state.
struct CapacityDemand {
  uint64_t new_keys = 0;
  bool state = false;
};

// A `Table` owns one table's memory: its rows, optimizer state, index, cache and string keys.
class Table {
 public:
  // Allocates and initialises the rows, or throws OutOfMemory.
  Table(
      Backend& backend, std::string name, const TableSettings& settings,
      const Checkpoint& checkpoint = [] {});

  const std::string& name() const { return name_; }
  const TableSettings& settings() const { return settings_; }
  bool keyed() const { return settings_.num_rows == 0; }
  bool on_host() const { return settings_.placement == Placement::kHost; }
  // Returns a view with no data pointer, which stays valid when growth moves the rows.
  RowsView shape() const { return {nullptr, dense_rows_, settings_.dim, settings_.dtype}; }
  // Returns the mapping from a dense table's slots to its ids. For a keyed table it is the
  // identity.
  Shard id_mapping() const { return keyed() ? Shard{} : settings_.shard; }
  const TableCounters& counts() const { return counts_; }
  size_t cache_bytes() const { return cache_.bytes(); }
  size_t text_bytes() const { return settings_.string_keys ? dictionary_.bytes() : 0; }
  KeyDictionary& dictionary() { return dictionary_; }
  // Estimates the work of reading or writing one row, in bytes. `computes_absent` is for a read
  // that returns the initial rows of absent keys.
  size_t work_per_id(bool computes_absent) const;
  // Estimates the fraction of a read's rows that come from host memory.
  float miss_rate() const { return miss_rate_.load(std::memory_order_relaxed); }

  // The parts of one table have the same stamp on every shard. It is set before the table enters
  // the catalog.
  uint64_t stamp = 0;
  // No write up to this version went to this table. It is set before the table enters the catalog.
  uint64_t created_at = 0;
  // This is set once the table has been replaced or dropped.
  std::atomic<bool> retired{false};
  TableAccess access;

  // The remaining members are only for the Executor, the backend work that it starts, and the
  // holder of a write barrier.
  RowsView rows() const { return {rows_.data(), slots_, settings_.dim, settings_.dtype}; }
  StateView state() const;
  const IndexView& index() const { return index_.view(); }
  const CacheView& cache() const { return cache_.view(); }
  // Returns a row of zeros on the device. Only keyed tables and host tables have one.
  const std::byte* zero_row() const { return zero_row_.get(); }
  // No slot at or above this number has ever held a key.
  uint64_t slots_used() const { return slots_used_; }

  bool lacks(const CapacityDemand& demand) const;
  // These are the three phases of growth, as in `GrowableArray`. With `overallocate`, `stage` asks
  // for more than the demand, so that the table grows less often. It throws OutOfMemory.
  void stage(const CapacityDemand& demand, bool overallocate, const Checkpoint& checkpoint = [] {});
  void commit();
  void clean_up();

  // Counts an optimizer step, and returns its parameters.
  StepRule next_step(std::optional<double> lr);
  void set_size(uint64_t size);
  // Marks slots as used, so that growth preserves rows that were uploaded before they had keys.
  void use_slots(uint64_t count) { slots_used_ = std::max(slots_used_, count); }
  void set_steps(uint64_t steps) { counts_.steps = steps; }
  void count_saturated_step() { ++counts_.saturated_steps; }
  void mark_changed(uint64_t version) { counts_.changed_at = version; }
  void count_rows(OpKind kind, uint64_t rows) {
    counts_.rows_by_op[static_cast<int>(kind)] += rows;
  }
  // Records the counters of a read of this many ids, and returns whether the cache is due for a
  // refill.
  bool count_read(const IdCounters& counters, uint32_t ids);
  bool begin_refill() { return cache_.begin_refill(); }

 private:
  void initialise_rows(const Checkpoint& checkpoint);
  bool lacks_state(const CapacityDemand& demand) const;
  std::byte* stage_array(GrowableArray& array, uint64_t slots, size_t slot_bytes, const char* what,
                         const std::string& advice, const Checkpoint& checkpoint);
  Memory zeros(size_t bytes, const char* what, const char* advice);
  bool could_move() const { return !on_host() && !backend_.shares_host_memory(); }
  std::string memory_advice() const;
  [[noreturn]] void reject(double bytes, const char* what, Placement placement,
                           const std::string& advice) const;

  Backend& backend_;
  const std::string name_;
  const TableSettings settings_;
  const uint64_t dense_rows_ = settings_.shard.rows_of(settings_.num_rows);
  GrowableArray rows_, state_;
  KeyIndex index_;
  RowCache cache_;
  Memory zero_row_;
  KeyDictionary dictionary_;
  uint64_t slots_ = 0, staged_slots_ = 0, slots_used_ = 0;
  TableCounters counts_;
  // These are moving averages over the ids of recent reads.
  std::atomic<float> absent_rate_{0}, miss_rate_{on_host() ? 1.0f : 0.0f};
};

}  // namespace hotrows
