// This header declares the sort of a write's ids. The sort has its own source file, because CUB is
// slow to compile.
#pragma once

#include <cstdint>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// A `Sort` is a stable sort of key-value pairs by the low `bits` bits of their keys.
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
