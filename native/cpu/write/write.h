// This header declares how the CPU backend initialises rows, and prepares and applies writes.
#pragma once

#include "device/backend.h"
#include "request/job.h"

namespace hotrows::cpu {

// An `Item` is one id of a write, with its slot and its values.
struct Item {
  int64_t slot;
  // The index of the id's op within the step, and the id's position in that op.
  uint32_t part, position;
  WriteEntry entry;
};

// `Prepared` holds one step's sorted ids and scratch space between `prepare` and `apply`.
struct Prepared {
  std::vector<Item> items;  // Sorted by slot, and in request order within a slot.
  std::vector<Item> spare;
  std::vector<float> sums;  // One row for each level of the tree in which gradients are summed.
  // These are the `SlotAssigner`'s results and state, for a keyed table.
  std::vector<int64_t> slots;
  std::vector<uintptr_t> seen;
  int64_t first_new;
};

// Allocates all the memory that `prepare` and `apply` need.
Prepared reserve(const Step& step);
// This stops early if `withdrawn` becomes true.
void prepare(const Step& step, Prepared& prepared, const std::atomic<bool>& withdrawn);

void apply(const Step& step, Prepared& prepared);
void refill(const Refill& due);

// Writes the initial row for `seed` into a slot.
void start_row(const RowsView& rows, const Init& init, int64_t slot, int64_t seed);
void put_row(const RowsView& rows, int64_t slot, const WriteEntry& entry);
// Sums the items' gradients and applies one optimizer step to the row. `sums` has a row for each
// level of the summation tree. A step that saturates raises FE_OVERFLOW.
void update_row(const RowsView& rows, const StepRule& rule, int64_t slot, int64_t seed,
                float* state, std::span<const Item> items, float* sums);

// Both functions write every page, even with zeros, so that the table's memory is committed from
// the start.
void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard);
void fill(float* values, size_t count, float value);

}  // namespace hotrows::cpu
