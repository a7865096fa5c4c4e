#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// Starts the lookups and pools of all the jobs, in one launch for each kind. `spare` is device
// memory that is this stream's alone.
void read(std::span<Job* const> jobs, std::span<int64_t> spare, const Device& device,
          cudaStream_t stream);
void load_read_kernels();

}  // namespace hotrows::cuda
