// This header declares the launches that change a table: its rows, its index and its cache.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/write/prepare.h"
#include "device/backend.h"

namespace hotrows::cuda {

// Applies the waves in order, with one launch for each wave and kind of kernel.
void apply(std::span<const Wave> waves, const Prepared& prepared, cudaStream_t stream);
void load_apply_kernels();

// Starts the inserts and deletes of a wave, after which each of its runs has a slot. `first_wave`
// means that no step has changed the tables since the batch was prepared.
void change_keys(const Wave& wave, bool first_wave, const Prepared& prepared, cudaStream_t stream);
void rehash(const IndexView& from, const IndexView& to, cudaStream_t stream);
void load_key_kernels();

// Starts copying the rows that a wave changed to their cache lines, for those that are cached.
void write_through(const Wave& wave, const Prepared& prepared, cudaStream_t stream);
void refill(std::span<const Refill> refills, cudaStream_t stream);
void load_cache_kernels();

void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard,
                Placement placement, cudaStream_t stream);
void fill(float* values, size_t count, float value, Placement placement, cudaStream_t stream);
void load_init_kernels();

}  // namespace hotrows::cuda
