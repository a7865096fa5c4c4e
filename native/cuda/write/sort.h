// The sort of a write's ids, in a file of its own because CUB is slow to compile.
#pragma once

#include <cstdint>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// Sorts pairs by the low `bits` of their keys, keeping equal keys in order.
struct Sort {
  uint32_t count;
  int bits;
  uint64_t *keys, *sorted_keys;
  uint32_t *values, *sorted_values;
  std::byte* workspace;
  size_t workspace_bytes;

  static Sort allocate_from(BumpAllocator& block, uint32_t count, int bits);
  void run(cudaStream_t stream) const;
};

void load_sort_kernels(const Device& device, cudaStream_t stream);

}  // namespace hotrows::cuda
