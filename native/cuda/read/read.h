// This header declares how the CUDA backend starts a batch of reads.
#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// Starts the lookups and pools of all the parts, with one launch for each kind of kernel. `spare`
// is GPU memory for row addresses that only this stream uses.
void read(std::span<const ReadPart> parts, std::span<int64_t> spare, const Device& device,
          cudaStream_t stream);
void load_read_kernels();

}  // namespace hotrows::cuda
