#pragma once

#include <cstdint>

namespace hotrows::cuda {

// The first index in [low, high) that is not `before`.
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
