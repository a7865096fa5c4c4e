#pragma once

#include "device/backend.h"

namespace hotrows::cpu {

// Both write every page, zeros too, so that the memory is really the table's from the start.
void initialise(const RowsView& rows, const Init& init, Shard shard);
void fill(float* values, size_t count, float value);

}  // namespace hotrows::cpu
