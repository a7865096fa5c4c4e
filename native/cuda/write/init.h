#pragma once

#include "cuda/common/runtime.h"
#include "device/backend.h"

namespace hotrows::cuda {

void initialise(const RowsView& rows, const Init& init, Shard shard, cudaStream_t stream);
void fill(float* values, size_t count, float value, cudaStream_t stream);
void load_init_kernels();

}  // namespace hotrows::cuda
