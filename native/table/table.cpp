#include "table/table.h"

#include "base/errors.h"
#include "base/format.h"
#include "memory/host_memory.h"

namespace hotrows {

Table::Table(Backend& backend, std::string name, const TableSettings& settings,
             const Checkpoint& checkpoint)
    : backend_(backend),
      name_(std::move(name)),
      settings_(settings),
      rows_(backend, settings.placement, keyed()),
      state_(backend, settings.placement, keyed()),
      index_(backend),
      cache_(settings.cache_bytes, shape().row_bytes(), keyed() ? kMaxKeys : dense_rows_) {
  if (keyed()) {
    stage({.new_keys = 1}, /*overallocate=*/false);
  } else {
    staged_slots_ = dense_rows_;
    stage_array(rows_, staged_slots_, shape().row_bytes(), "rows",
                "use fewer rows or a smaller dim, " + memory_advice(), checkpoint);
  }
  commit();
  if (cache_.bytes()) {
    if (dense_rows_ > kMaxKeys) {
      throw InvalidRequest(concat("a table with a cache has at most ", kMaxKeys, " rows"));
    }
    cache_.adopt(zeros(cache_.bytes(), "cache", "use a smaller cache_bytes, or drop a table"));
  }
  if (keyed() || on_host()) zero_row_ = zeros(shape().row_bytes(), "bookkeeping", "drop a table");
  initialise_rows(checkpoint);
  set_size(dense_rows_);
}

void Table::initialise_rows(const Checkpoint& checkpoint) {
  const DeviceCosts costs = backend_.costs();
  const size_t byte_cost = 1 + (settings_.init.kind == InitKind::kZeros ? 0 : costs.initial_byte) +
                           (on_host() ? costs.bus_byte : 0);
  // The whole device works on a slice here, so it can be larger than a read's.
  const uint64_t step = 4 * costs.slice_bytes / (byte_cost * shape().row_bytes()) + 1;
  RowsView slice = rows();
  for (uint64_t first = 0; first < dense_rows_; first = slice.slots) {
    if (first) checkpoint();
    slice.slots = std::min(first + step, dense_rows_);
    backend_.initialise(slice, first, settings_.init, settings_.shard, settings_.placement);
  }
}

size_t Table::work_per_id(bool computes_absent) const {
  // Memory is read in sectors, and finding a string takes about as long as reading a small row.
  constexpr size_t kSectorBytes = 32, kStringWork = 256;
  const size_t row_bytes = std::max(shape().row_bytes(), kSectorBytes);
  const size_t work = sizeof(int64_t) + row_bytes + (settings_.string_keys ? kStringWork : 0);
  if (!computes_absent || !keyed() || settings_.init.kind == InitKind::kZeros) return work;
  return work +
         row_bytes * absent_rate_.load(std::memory_order_relaxed) * backend_.costs().initial_byte;
}

StateView Table::state() const {
  return {reinterpret_cast<float*>(state_.data()), settings_.optimizer.state_floats(settings_.dim),
          settings_.optimizer.initial_state};
}

bool Table::lacks_state(const CapacityDemand& demand) const {
  return demand.state && state().per_slot && !state_.data();
}

bool Table::lacks(const CapacityDemand& demand) const {
  return lacks_state(demand) ||
         (keyed() && counts_.size + demand.new_keys > std::min(slots_, index_.room()));
}

void Table::stage(const CapacityDemand& demand, bool overallocate, const Checkpoint& checkpoint) {
  const size_t row_bytes = shape().row_bytes();
  staged_slots_ = slots_;
  if (keyed()) {
    const uint64_t keys = counts_.size + demand.new_keys;
    if (keys > kMaxKeys) {
      throw OutOfMemory(
          concat("table ", quote(name_), " would be over the limit of ", kMaxKeys, " keys"),
          {.advice = "delete some, or split it", .table = name_});
    }
    if (keys > slots_) {
      // A small array grows by copying, which is costly, so it doubles. A large one grows in place,
      // which is cheap, so it grows by an eighth.
      const uint64_t more = rows_.bytes() <= GrowableArray::kSmallBytes / 2 ? slots_ : slots_ / 8;
      staged_slots_ = std::max(keys, overallocate ? std::min(slots_ + more, kMaxKeys) : 0);
    }
    stage_array(rows_, staged_slots_, row_bytes, "rows", "delete keys, " + memory_advice(),
                checkpoint);
    if (!index_.stage(keys, checkpoint)) {
      reject(KeyIndex::bytes_for(keys), "index", Placement::kDevice,
             concat("delete keys, ", cache_bytes() ? "use a smaller cache_bytes, " : "",
                    "or drop a table"));
    }
  }
  const bool first_state = lacks_state(demand);
  if (!first_state && !state_.data()) return;
  const StateView kept = state();
  std::byte* data =
      stage_array(state_, staged_slots_, kept.per_slot * sizeof(float), "optimizer state",
                  concat("train it with RowwiseAdagrad or SGD, which keep little state or none, ",
                         could_move() ? "keep it in host memory with placement='host', " : "",
                         "or drop a table"),
                  checkpoint);
  // Only the first allocation is filled. Later, a slot's state is initialised when a key takes the
  // slot.
  const size_t count = first_state ? staged_slots_ * kept.per_slot : 0;
  const size_t step = backend_.costs().slice_bytes / sizeof(float);
  for (size_t at = 0; at < count; at += step) {
    checkpoint();
    backend_.fill(reinterpret_cast<float*>(data) + at, std::min(step, count - at), kept.initial,
                  settings_.placement);
  }
}

void Table::commit() {
  rows_.commit();
  state_.commit();
  index_.commit();
  slots_ = staged_slots_;
  counts_.row_bytes = rows_.bytes();
  counts_.state_bytes = state_.bytes();
  counts_.index_bytes = index_.bytes();
}

void Table::clean_up() {
  rows_.clean_up();
  state_.clean_up();
  index_.clean_up();
  staged_slots_ = slots_;
}

std::byte* Table::stage_array(GrowableArray& array, uint64_t slots, size_t slot_bytes,
                              const char* what, const std::string& advice,
                              const Checkpoint& checkpoint) {
  slots = std::max<uint64_t>(slots, 1);  // A shard may have none of a tiny table's rows.
  // The size is computed in floating point, because the product may exceed 64 bits.
  const double bytes = static_cast<double>(slots) * slot_bytes;
  std::byte* data = bytes < 0x1p60
                        ? array.stage(slots * slot_bytes, slots_used_ * slot_bytes, checkpoint)
                        : nullptr;
  if (!data) reject(bytes - array.bytes(), what, settings_.placement, advice);
  return data;
}

Memory Table::zeros(size_t bytes, const char* what, const char* advice) {
  Memory memory = backend_.allocate(bytes, Placement::kDevice);
  if (!memory) reject(bytes, what, Placement::kDevice, advice);
  backend_.clear(memory.get(), bytes);
  return memory;
}

std::string Table::memory_advice() const {
  return concat(
      could_move() ? "keep the rows in host memory with placement='host' and the hot ones on "
                     "the GPU with cache_bytes=, "
                   : "",
      settings_.dtype == DType::kFloat32 ? "use a 16-bit dtype, " : "",
      settings_.dtype != DType::kInt8 ? "serve it with dtype='int8', " : "", "or drop a table");
}

void Table::reject(double bytes, const char* what, Placement placement,
                   const std::string& advice) const {
  const bool host = placement == Placement::kHost;
  const DeviceMemory room = host ? host_memory() : backend_.memory();
  throw OutOfMemory(concat("table ", quote(name_), " does not fit: it needs ", format_bytes(bytes),
                           keyed() && slots_ ? " more" : "", " of memory for its ", what, ", and ",
                           host ? "the host" : backend_.device(), " has ", format_bytes(room.free),
                           " free of ", format_bytes(room.total),
                           !host && backend_.budget()->limited() ? " (the server's --memory)" : "",
                           ", of which requests keep ", format_bytes(kHeadroom),
                           backend_.allocation_failure_cause(bytes, placement)),
                    {.advice = advice, .table = name_});
}

StepRule Table::next_step(std::optional<double> lr) {
  StepRule rule = settings_.optimizer.rule(++counts_.steps, lr.value_or(settings_.optimizer.lr));
  rule.id_mapping = id_mapping();
  return rule;
}

void Table::set_size(uint64_t size) {
  counts_.size = size;
  use_slots(size);
}

bool Table::count_read(const IdCounters& counters, uint32_t ids) {
  const auto update = [&](std::atomic<float>& rate, uint32_t count) {
    constexpr float kWeightOfThePast = 4096;
    rate.store((rate.load(std::memory_order_relaxed) * kWeightOfThePast + count) /
                   (kWeightOfThePast + ids),
               std::memory_order_relaxed);
  };
  update(absent_rate_, counters.absent);
  if (cache_.bytes()) update(miss_rate_, counters.misses);
  counts_.absent += counters.absent;
  if (!on_host()) return false;
  counts_.cache_hits += counters.hits;
  counts_.cache_misses += counters.misses;
  return cache_.note_reads(counters);
}

}  // namespace hotrows
