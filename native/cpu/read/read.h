// This header declares the CPU backend's lookups and pools.
#pragma once

#include "request/job.h"

namespace hotrows::cpu {

// Runs bags [first, last) of a pool, or ids [first, last) of a lookup.
void read(const Op& op, uint32_t first, uint32_t last);

}  // namespace hotrows::cpu
