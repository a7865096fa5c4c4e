// This header declares memory that a GPU can read and that grows in place.
#pragma once

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// Reserves addresses on the GPU or in pinned host memory, as `Backend::reserve` describes. It
// returns null if the driver does not support that, or has no addresses left.
std::unique_ptr<VirtualRegion> reserve(const Device& device, Placement placement,
                                       std::optional<size_t> bytes);

}  // namespace hotrows::cuda
