#pragma once

#include "request/job.h"

namespace hotrows::cpu {

// Runs bags [first, last) of a pool, or those ids of a lookup.
void read(const Op& op, uint32_t first, uint32_t last);

}  // namespace hotrows::cpu
