// A table: rows in slots, the optimizer's state for them, and an index from keys to slots. A dense
// table has no index: there an id is its slot or, on a shard, a simple function of it.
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

struct TableSettings {
  uint32_t dim = 0;
  uint64_t num_rows = 0;  // Over all shards. 0 in a keyed table.
  bool string_keys = false;
  DType dtype = DType::kFloat32;
  Placement placement = Placement::kDevice;  // Of the rows and the optimizer's state.
  size_t cache_bytes = 0;
  Init init;
  Optimizer optimizer;
  bool unsigned_keys = false;  // Only their order depends on it.
  Shard shard = {};
};

// What any thread may read of a table that is in use.
struct TableCounters {
  using Count = std::atomic<uint64_t>;
  Count size, steps, saturated_steps, absent, cache_hits, cache_misses;
  Count changed_at;  // The version of its last write.
  Count row_bytes, state_bytes, index_bytes;
  std::array<Count, std::size(kOpNames)> rows_by_op;
};

// What a batch of writes needs a table to have.
struct CapacityDemand {
  uint64_t new_keys = 0;
  bool state = false;
};

class Table {
 public:
  // Allocates and initialises the rows, or throws OutOfMemory.
  Table(Backend& backend, std::string name, const TableSettings& settings);

  const std::string& name() const { return name_; }
  const TableSettings& settings() const { return settings_; }
  bool keyed() const { return settings_.num_rows == 0; }
  bool on_host() const { return settings_.placement == Placement::kHost; }
  // The rows without their memory, which may move.
  RowsView shape() const { return {nullptr, dense_rows_, settings_.dim, settings_.dtype}; }
  // From a slot's place in a dense table to its id. In a keyed one it changes nothing.
  Shard id_mapping() const { return keyed() ? Shard{} : settings_.shard; }
  const TableCounters& counts() const { return counts_; }
  size_t cache_bytes() const { return cache_.bytes(); }
  size_t text_bytes() const { return settings_.string_keys ? dictionary_.bytes() : 0; }
  KeyDictionary& dictionary() { return dictionary_; }

  // The same on every shard for the parts of one table. Set before it is listed.
  uint64_t stamp = 0;
  // No write up to this version went to it. Set before it is listed.
  uint64_t created_at = 0;
  // Set once another table, or none, has its name.
  std::atomic<bool> retired{false};
  // While this is set, its writes stay in the queue, and others pass them.
  std::atomic<bool> frozen{false};

  // The rest is for the Executor and what it runs, and for whoever holds writes back.
  RowsView rows() const { return {rows_.data(), slots_, settings_.dim, settings_.dtype}; }
  StateView state() const;
  const IndexView& index() const { return index_.view(); }
  const CacheView& cache() const { return cache_.view(); }
  // A row of zeros on the device, in a keyed or a host table.
  const std::byte* zero_row() const { return zero_row_.get(); }
  // No slot from here on has ever had a key.
  uint64_t slots_used() const { return slots_used_; }

  bool lacks(const CapacityDemand& demand) const;
  // These are as a GrowableArray's. With `overallocate`, it asks for more than the demand, so as to
  // grow seldom. Throws OutOfMemory.
  void stage(const CapacityDemand& demand, bool overallocate);
  void commit();
  void clean_up();

  // Counts a step.
  StepRule next_step(std::optional<double> lr);
  void set_size(uint64_t size);
  // So that growing keeps what was uploaded to them before they had keys.
  void use_slots(uint64_t count) { slots_used_ = std::max(slots_used_, count); }
  void set_steps(uint64_t steps) { counts_.steps = steps; }
  void count_saturated_step() { ++counts_.saturated_steps; }
  void mark_changed(uint64_t version) { counts_.changed_at = version; }
  void count_rows(OpKind kind, uint64_t rows) {
    counts_.rows_by_op[static_cast<int>(kind)] += rows;
  }
  // Returns whether the cache is due for a refill.
  bool count_read(const IdCounters& counters);
  bool begin_refill() { return cache_.begin_refill(); }

 private:
  bool lacks_state(const CapacityDemand& demand) const;
  std::byte* stage_array(GrowableArray& array, uint64_t slots, size_t slot_bytes, const char* what,
                         const std::string& advice);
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
};

}  // namespace hotrows
