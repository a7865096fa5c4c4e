// What a write does to one row.
#pragma once

#include "cpu/prepare.h"

namespace hotrows::cpu {

// Gives a slot that a key has just taken its initial row.
void start_row(const RowsView& rows, const Init& init, int64_t slot, int64_t seed);
void put_row(const RowsView& rows, int64_t slot, const Entry& entry);
// `sums` has a row for each level of the tree that the items' gradients are summed in. Returns
// whether a 16-bit value saturated. A float32 that does raises FE_OVERFLOW.
bool update_row(const RowsView& rows, const StepRule& rule, int64_t slot, float* state,
                std::span<const Item> items, float* sums);

}  // namespace hotrows::cpu
