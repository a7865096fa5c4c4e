// A warp's queue of rows that passed a query's gate, on their way to its list.
//
// Entering a list takes two trips to memory, which are slow while rows stream through it. So a warp
// makes them for 32 entrants at once.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {

// How many of these lanes come before this one.
inline __device__ unsigned lanes_before(unsigned lanes) {
  return __popc(lanes & ((1u << threadIdx.x % kWarp) - 1));
}

// In shared memory. The whole warp makes each call, and keeps the queue's length.
class CandidateQueue {
 public:
  // Of one tile of queries, by query and row. The padding spreads a warp's writes over all banks.
  float gains[kTileQueries][kTilePositions + 4];
  float floors[kTileQueries];

  // Queues the gains that are not below their floors, and returns the new length. `wanted` has a
  // bit for each query to look at, and each lane brings the key of one row.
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

  // Moves up to 32 to their lists, unless their bounds or their queries' exclusions bar them.
  __device__ void flush(const TopKState& top_k, uint32_t first, uint32_t count) {
    const unsigned lane = threadIdx.x % kWarp;
    __syncwarp();
    const Candidate mine = lane < count ? queue_[first + lane] : Candidate{};
    __syncwarp();
    const Hit hit{top_k.ranking.tie_break(mine.key), top_k.ranking.score_bits(mine.gain)};
    const bool enters = lane < count && !better(top_k.bounds[mine.query], hit) &&
                        !top_k.exclusions.has(mine.query, mine.key);
    if (!__any_sync(kAllLanes, enters)) return;  // As when all rows tie.
    // One lane takes room for all of a query's.
    const unsigned peers = __match_any_sync(kAllLanes, enters ? mine.query : UINT32_MAX);
    unsigned long long at = 0;
    if (enters && !lanes_before(peers)) {
      at = atomicAdd(&top_k.lengths[mine.query].offered, __popc(peers));
    }
    at = __shfl_sync(kAllLanes, at, __ffs(peers) - 1) + lanes_before(peers);
    if (enters && at < top_k.capacity) top_k.lists[mine.query * top_k.capacity + at] = hit;
  }

 private:
  struct alignas(16) Candidate {
    int64_t key;
    float gain;
    uint32_t query;
  };
  Candidate queue_[2 * kWarp];
};

}  // namespace hotrows::cuda
