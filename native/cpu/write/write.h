// This header declares how the CPU backend initialises rows, and prepares and applies writes.
#pragma once

#include "device/backend.h"
#include "request/job.h"

namespace hotrows::cpu {

struct Item {
  int64_t slot;
  uint32_t part, position;  // Which of its step's ops it is from, and where in that.
  WriteEntry entry;
};

struct Prepared {
  std::vector<Item> items;  // By slot, and in request order within a slot.
  std::vector<Item> spare;
  std::vector<float> sums;  // A row for each level of the tree that gradients are summed in.
  // For a keyed table, as in SlotAssigner.
  std::vector<int64_t> slots;
  std::vector<uintptr_t> seen;
  int64_t first_new;
};

// Allocates all that `prepare` and `apply` need.
Prepared reserve(const Step& step);
void prepare(const Step& step, Prepared& prepared);

void apply(const Step& step, Prepared& prepared);
void refill(const Refill& due);

// Gives a slot that a key has just taken its initial row.
void start_row(const RowsView& rows, const Init& init, int64_t slot, int64_t seed);
void put_row(const RowsView& rows, int64_t slot, const WriteEntry& entry);
// `sums` has a row for each level of the tree that the items' gradients are summed in.
// A step that saturates raises FE_OVERFLOW.
void update_row(const RowsView& rows, const StepRule& rule, int64_t slot, int64_t seed,
                float* state, std::span<const Item> items, float* sums);

// Both write every page, zeros too, so that the memory is really the table's from the start.
void initialise(const RowsView& rows, const Init& init, Shard shard);
void fill(float* values, size_t count, float value);

}  // namespace hotrows::cpu
