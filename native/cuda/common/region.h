// Memory that a GPU reads, and that grows in place.
#pragma once

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// Null if the driver cannot do it, or has no addresses to spare.
std::unique_ptr<VirtualRegion> reserve(const Device& device, Placement placement);

}  // namespace hotrows::cuda
