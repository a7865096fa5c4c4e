// This header declares the kernel that turns the lengths of bags into offsets.
#pragma once

#include <span>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

// Starts the work that `Backend::scan_lengths` describes.
void scan_lengths(const int64_t* lengths, uint32_t bags, uint32_t* offsets,
                  std::span<uint64_t> sums, uint64_t* has_long_bag, cudaStream_t stream);
void load_length_kernels();

}  // namespace hotrows::cuda
