// The first half of a write: its ids, grouped by row, and the partial sums of its hot rows.
#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// The entries of one row, stored at the first of them.
struct alignas(16) Run {
  int64_t slot;       // kNoSlot for a new key, until it is given one.
  uint32_t length;    // 0 at every other entry.
  uint32_t position;  // Of its first id in the batch.
};

// A run longer than kFanIn is cut into chunks of that many entries, counted from its own start,
// and each chunk has a row of partial sums. Among kFanIn aligned entries, at most one first chunk
// and one later chunk can start, which gives each a place without any counting.
HOTROWS_HOST_DEVICE uint32_t chunk_index(uint32_t run_start, uint32_t chunk) {
  return 2 * (run_start / kFanIn + chunk) + (chunk == 0);
}

// One step's share of the batch's arrays.
struct PreparedStep {
  Run* runs;
  const WriteEntry* entries;    // By slot, and in request order within a slot.
  const int64_t *keys, *seeds;  // By position in the batch. Seeds are as in Op::seeds.
  float* partials;
  uint32_t width;  // Values that a thread can move at once.
};

struct Prepared {
  Memory scratch;
  std::vector<PreparedStep> steps;
};

// Starts the work for all the jobs: one sort, and one launch for each stage.
Prepared prepare(std::span<Job* const> jobs, const Device& device, cudaStream_t stream);
void load_prepare_kernels();

}  // namespace hotrows::cuda
