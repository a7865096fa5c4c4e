// This header defines the queue through which rows that pass a query's threshold reach the query's
// list of hits.
//
// Appending to a list takes two dependent memory accesses, which are slow while the scan saturates
// memory. So a warp collects candidates, and appends 32 at once.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {

// Returns how many of the lanes in the mask `lanes` come before this thread's lane.
inline __device__ unsigned lanes_before(unsigned lanes) {
  return __popc(lanes & ((1u << threadIdx.x % kWarp) - 1));
}

// A `CandidateQueue` is one warp's queue, in shared memory. All lanes of the warp must make each
// call together, and the caller keeps track of the queue's length.
class CandidateQueue {
 public:
  // The caller stores the gains of one tile of queries here, by query and row. The padding spreads
  // a warp's writes over all banks of shared memory.
  float gains[kTileQueries][kTilePositions + 4];
  float floors[kTileQueries];

  // Queues the rows whose gains are not below their floors, and returns the new length. `wanted`
  // has a bit for each query to examine, and each lane passes one row as `item`.
  __device__ __noinline__ uint32_t add(const TopKState& top_k, uint32_t length,
                                       uint32_t first_query, unsigned wanted,
                                       ScanRange::KeyAndSlot item) {
    __syncwarp();
    for (; wanted; wanted &= wanted - 1) {
      const uint32_t q = __ffs(wanted) - 1;
      const float gain = gains[q][threadIdx.x % kWarp];
      const bool passes = item.slot_plus_one && !(gain < floors[q]);
      const unsigned passing = __ballot_sync(kAllLanes, passes);
      if (passes) queue_[length + lanes_before(passing)] = {item.key, gain, first_query + q};
      if ((length += __popc(passing)) >= kWarp) flush(top_k, length -= kWarp, kWarp);
    }
    __syncwarp();
    return length;
  }

  // Appends up to 32 candidates to their queries' lists, one for each lane. It drops those that are
  // worse than their query's bound, or that the query excludes.
  __device__ void flush(const TopKState& top_k, uint32_t first, uint32_t count) {
    const unsigned lane = threadIdx.x % kWarp;
    __syncwarp();
    const Candidate mine = lane < count ? queue_[first + lane] : Candidate{};
    __syncwarp();
    const Hit hit{top_k.ranking.tie_break(mine.key), top_k.ranking.score_bits(mine.gain)};
    const bool enters = lane < count && !better(top_k.bounds[mine.query], hit) &&
                        !top_k.exclusions.has(mine.query, mine.key);
    // This is common when all rows have the same score.
    if (!__any_sync(kAllLanes, enters)) return;
    // One lane reserves room for all the candidates of a query, with a single atomic.
    const unsigned peers = __match_any_sync(kAllLanes, enters ? mine.query : UINT32_MAX);
    unsigned long long at = 0;
    if (enters && !lanes_before(peers)) {
      at = atomicAdd(&top_k.lengths[mine.query].offered, __popc(peers));
    }
    at = __shfl_sync(kAllLanes, at, __ffs(peers) - 1) + lanes_before(peers);
    if (enters && at < top_k.capacity) top_k.lists[mine.query * top_k.capacity + at] = hit;
  }

 private:
  // A `Candidate` is a row that passed one query's threshold.
  struct alignas(16) Candidate {
    int64_t key;
    float gain;
    uint32_t query;
  };
  Candidate queue_[2 * kWarp];
};

}  // namespace hotrows::cuda
