#pragma once

#include "core/job.h"

namespace hotrows::cpu {

// Runs a lookup or a pool.
void read(const Op& op);

}  // namespace hotrows::cpu
