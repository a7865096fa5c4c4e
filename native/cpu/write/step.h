// What a write does to one row.
#pragma once

#include "cpu/write/prepare.h"

namespace hotrows::cpu {

// Gives a slot that a key has just taken its initial row.
void start_row(const RowsView& rows, const Init& init, int64_t slot, int64_t seed);
void put_row(const RowsView& rows, int64_t slot, const Entry& entry);
// `sums` has a row for each level of the tree that the items' gradients are summed in.
// A step that saturates raises FE_OVERFLOW.
void update_row(const RowsView& rows, const StepRule& rule, int64_t slot, int64_t seed,
                float* state, std::span<const Item> items, float* sums);

}  // namespace hotrows::cpu
