// The second half of a write: each row that it names changes once.
#pragma once

#include "cuda/write/prepare.h"

namespace hotrows::cuda {

// Starts one launch for each wave and kind of op.
void apply(std::span<const Wave> waves, const Prepared& prepared, cudaStream_t stream);
void load_apply_kernels();

}  // namespace hotrows::cuda
