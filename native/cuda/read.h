#pragma once

#include "core/job.h"
#include "cuda/runtime.h"

namespace hotrows::cuda {

// Starts the lookups and pools of all the jobs, in one launch for each kind.
void read(std::span<Job* const> jobs, const Device& device, cudaStream_t stream);
void load_read_kernels();

}  // namespace hotrows::cuda
