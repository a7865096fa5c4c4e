// This header defines how a kernel reports the outcomes of its ids to the host.
#pragma once

#include "device/locate.h"

namespace hotrows::cuda {

// Adds up the outcomes of a block of IdCounters::kIds threads, all of which must call it. Each
// block has its own counters in pinned host memory, because atomics do not work across the PCIe
// bus. A block with nothing to report writes nothing.
__device__ __forceinline__ void report(const IdOutcome& outcome, uint32_t position,
                                       IdCounters* counters) {
  __shared__ uint32_t first_absent;
  if (threadIdx.x == 0) first_absent = UINT32_MAX;
  if (!__syncthreads_or(outcome.absent | outcome.hit | outcome.miss)) return;
  if (outcome.absent) atomicMin(&first_absent, position);
  IdCounters sum;
  sum.absent = __syncthreads_count(outcome.absent);
  sum.hits = __syncthreads_count(outcome.hit);
  sum.misses = __syncthreads_count(outcome.miss);
  sum.new_entries = __syncthreads_count(outcome.new_entry);
  sum.first_absent = first_absent;
  if (threadIdx.x == 0) *counters = sum;
}

}  // namespace hotrows::cuda
