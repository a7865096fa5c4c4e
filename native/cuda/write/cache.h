// Changes to the caches of host tables.
#pragma once

#include "cuda/write/prepare.h"

namespace hotrows::cuda {

// Starts copying the rows that a wave changed to their lines, where they have any.
void write_through(const Wave& wave, const Prepared& prepared, cudaStream_t stream);
void refill(std::span<const Refill> refills, cudaStream_t stream);
void load_cache_kernels();

}  // namespace hotrows::cuda
