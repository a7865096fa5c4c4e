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
class Entrants {
 public:
  // Of one tile of queries, by query and row. The padding spreads a warp's writes over all banks.
  float gains[kTileQueries][kTilePlaces + 4];
  float floors[kTileQueries];

  // Queues the gains that are not below their floors, and returns the new length. `wanted` has a
  // bit for each query to look at, and each lane brings the key of one row.
  __device__ __noinline__ uint32_t add(const Contest& contest, uint32_t length,
                                       uint32_t first_query, unsigned wanted, Places::Held held) {
    __syncwarp();
    for (; wanted; wanted &= wanted - 1) {
      const uint32_t q = __ffs(wanted) - 1;
      const float gain = gains[q][threadIdx.x % kWarp];
      const bool passes = held.tenant && !(gain < floors[q]);
      const unsigned passing = __ballot_sync(kAllLanes, passes);
      if (passes) queue_[length + lanes_before(passing)] = {held.key, gain, first_query + q};
      if ((length += __popc(passing)) >= kWarp) enter(contest, length -= kWarp, kWarp);
    }
    __syncwarp();
    return length;
  }

  // Moves up to 32 to their lists, unless their bounds or their queries' exclusions bar them.
  __device__ void enter(const Contest& contest, uint32_t first, uint32_t count) {
    const unsigned lane = threadIdx.x % kWarp;
    __syncwarp();
    const Entrant mine = lane < count ? queue_[first + lane] : Entrant{};
    __syncwarp();
    const Hit hit{contest.ranking.tie(mine.key), contest.ranking.merit(mine.gain)};
    const bool enters = lane < count && !better(contest.bounds[mine.query], hit) &&
                        !contest.exclusions.has(mine.query, mine.key);
    if (!__any_sync(kAllLanes, enters)) return;  // As when all rows tie.
    // One lane takes room for all of a query's.
    const unsigned fellows = __match_any_sync(kAllLanes, enters ? mine.query : UINT32_MAX);
    unsigned long long at = 0;
    if (enters && !lanes_before(fellows)) {
      at = atomicAdd(&contest.lengths[mine.query].offered, __popc(fellows));
    }
    at = __shfl_sync(kAllLanes, at, __ffs(fellows) - 1) + lanes_before(fellows);
    if (enters && at < contest.capacity) contest.lists[mine.query * contest.capacity + at] = hit;
  }

 private:
  struct alignas(16) Entrant {
    int64_t key;
    float gain;
    uint32_t query;
  };
  Entrant queue_[2 * kWarp];
};

}  // namespace hotrows::cuda
