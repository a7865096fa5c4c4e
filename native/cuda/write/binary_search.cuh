// This header defines a binary search for kernels.
#pragma once

#include <cstdint>

namespace hotrows::cuda {

// Returns the first index in [low, high) for which `before` is false, or `high` if there is none.
template <class Before>
__device__ uint32_t partition_point(uint32_t low, uint32_t high, Before before) {
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace hotrows::cuda
