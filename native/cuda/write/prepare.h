// This header declares how the CUDA backend prepares a write. Preparation sorts the write's ids by
// slot and computes partial sums for often-repeated rows, without changing any table.
#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// A `Run` describes the consecutive sorted entries that belong to one row. There is an element for
// every entry, and a run is recorded at its first entry.
struct alignas(16) Run {
  int64_t slot;       // This is kNoSlot for a new key, until the key is inserted.
  uint32_t length;    // This is 0 for an entry that does not start a run.
  uint32_t position;  // The position of the run's first id in the unsorted batch.
};

// Returns the array position of a run's chunk. A run longer than kFanIn is split into chunks of
// that many entries, counted from the run's start, and each chunk has a row of partial sums. In any
// aligned group of kFanIn entries, at most one first chunk and one later chunk can start, so two
// positions for each group are enough and no prefix sum is needed.
HOTROWS_HOST_DEVICE uint32_t chunk_index(uint32_t run_start, uint32_t chunk) {
  return 2 * (run_start / kFanIn + chunk) + (chunk == 0);
}

// A `PreparedStep` points to one step's part of the batch's arrays.
struct PreparedStep {
  Run* runs;
  const WriteEntry* entries;  // Sorted by slot, and in request order within a slot.
  // These are indexed by position in the unsorted batch. Op::seeds explains the seeds.
  const int64_t *keys, *seeds;
  float* partials;
  uint32_t width;  // The number of values in a slice.
};

// `Prepared` holds a batch's scratch memory and its steps between `prepare` and `apply`.
struct Prepared {
  Memory scratch;
  std::vector<PreparedStep> steps;
};

// Starts preparing all the jobs together, with one sort and one launch for each stage.
Prepared prepare(std::span<Job* const> jobs, const Device& device, cudaStream_t stream);
void load_prepare_kernels();

}  // namespace hotrows::cuda
