// This header declares memory that a GPU can read and that grows in place.
#pragma once

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// These reserve addresses in pinned host memory, and for all of the GPU's memory. They return null
// if the driver does not support that, or has no addresses left.
std::unique_ptr<VirtualRegion> reserve_pinned(const Device& device, size_t bytes);
std::unique_ptr<VirtualRegion> reserve_on_device(const Device& device);

}  // namespace hotrows::cuda
