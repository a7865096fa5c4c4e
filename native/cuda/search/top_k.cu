// The kernels before and between a sweep's scans. Each has a block for each query.
#include "cuda/common/launch.cuh"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {
namespace {

constexpr unsigned kOpenThreads = 256;

// Gives every thread the same result, from a tree of a fixed shape.
template <class Join>
__device__ float join_block(float mine, Join join) {
  __shared__ float of_warp[kOpenThreads / kWarp];
  for (int apart = kWarp / 2; apart; apart /= 2) {
    mine = join(mine, __shfl_xor_sync(kAllLanes, mine, apart));
  }
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  float all = of_warp[0];
  for (unsigned warp = 1; warp < kOpenThreads / kWarp; ++warp) all = join(all, of_warp[warp]);
  return all;
}

// Returns the value as it was stored.
__device__ float store_query(const Contest& contest, uint32_t query, uint32_t column, float value) {
  if (!contest.tensor_cores) {
    return static_cast<float*>(contest.queries)[size_t{query} * contest.columns + column] = value;
  }
  // A tile's eight queries take turns, with 32 columns each.
  const size_t at = size_t{query / kTileQueries} * kTileQueries * contest.columns +
                    (column / 32 * kTileQueries + query % kTileQueries) * 32 + column % 32;
  if (contest.places.rows.dtype == DType::kFloat16) {
    return widen(static_cast<Float16*>(contest.queries)[at] = narrow<Float16>(value));
  }
  return widen(static_cast<BFloat16*>(contest.queries)[at] = narrow<BFloat16>(value));
}

__global__ void __launch_bounds__(kOpenThreads)
    open_lists(const __grid_constant__ Contest contest, const void* queries, DType dtype) {
  const uint32_t query = blockIdx.x, dim = contest.places.rows.dim;
  const bool real = query < contest.count;
  const auto given = [&](uint32_t column) {
    float value = 0;
    if (real && column < dim) {
      with_type(dtype, [&](auto zero) {
        value = widen(static_cast<const decltype(zero)*>(queries)[size_t{query} * dim + column]);
      });
    }
    return value;
  };
  const float first = given(threadIdx.x);  // Kept, as it may have come over the bus.
  const auto value_at = [&](uint32_t column) {
    return column == threadIdx.x ? first : given(column);
  };
  float largest = 0;
  for (uint32_t column = threadIdx.x; column < dim; column += kOpenThreads) {
    const float value = value_at(column);
    largest = within(value, FLT_MAX) ? fmaxf(largest, fabsf(value)) : INFINITY;
  }
  largest = join_block(largest, [](float a, float b) { return fmaxf(a, b); });
  const bool finite = largest <= FLT_MAX;

  // A power of two changes no digit. It brings any query into float16's range, and under cosine
  // keeps its length within float32's.
  const bool cosine = contest.ranking.metric == Metric::kCosine;
  const bool to_float16 = contest.tensor_cores && contest.places.rows.dtype == DType::kFloat16;
  int shift =
      finite && (cosine || to_float16) ? Ranking::shift_for(largest, to_float16 ? 15 : 0) : 0;
  if (!cosine) shift = min(shift, 126);
  float squares = 0;
  for (uint32_t column = threadIdx.x; column < contest.columns; column += kOpenThreads) {
    const float value = finite ? ldexpf(value_at(column), shift) : 0;
    const float stored = store_query(contest, query, column, value);
    squares += stored * stored;
  }
  squares = join_block(squares, [](float a, float b) { return a + b; });
  if (threadIdx.x) return;
  if (!finite) contest.report->not_finite[query] = 1;
  contest.gates[query] = {contest.ranking.query_factor(shift, squares),
                          real && finite ? -INFINITY : INFINITY};
  contest.bounds[query] = {};
  contest.lengths[query].offered = 0;
}

constexpr unsigned kCutThreads = 1024;
constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
static_assert(kDigits == 2 * kCutThreads && kCutThreads == kWarp * kWarp);

// A hit as one number, in the top 96 bits.
using Standing = unsigned __int128;

__device__ Standing standing_of(const Hit hit) {
  return Standing{hit.merit} << 96 | Standing{hit.tie} << 32;
}

// The sum over the threads before this one.
__device__ uint32_t sum_before(uint32_t mine) {
  __shared__ uint32_t of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  uint32_t through = mine;
  for (unsigned apart = 1; apart < kWarp; apart *= 2) {
    const uint32_t other = __shfl_up_sync(kAllLanes, through, apart);
    if (lane >= apart) through += other;
  }
  if (lane == kWarp - 1) of_warp[warp] = through;
  __syncthreads();
  return through - mine + __reduce_add_sync(kAllLanes, lane < warp ? of_warp[lane] : 0);
}

// A bound that exactly k of the hits reach, found a digit at a time. There are k or more.
__device__ Hit bound_of_best(const Hit* hits, uint32_t count, uint32_t k) {
  struct Choice {
    uint32_t digit, wanted, held;
  };
  __shared__ uint32_t holding[kDigits];
  __shared__ Choice chosen;
  const uint32_t mine = kDigits - 1 - 2 * threadIdx.x;  // This digit and the one below.
  Standing bound = 0;
  for (int shift = 128 - kDigitBits; shift > 32 - kDigitBits; shift -= kDigitBits) {
    holding[mine] = holding[mine - 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += kCutThreads) {
      const Standing rest = (standing_of(hits[i]) ^ bound) >> shift;
      if (rest < kDigits) atomicAdd(&holding[static_cast<uint32_t>(rest)], 1);
    }
    __syncthreads();
    const uint32_t high = holding[mine], low = holding[mine - 1], above = sum_before(high + low);
    if (above < k && k <= above + high + low) {
      chosen = k <= above + high ? Choice{mine, k - above, high}
                                 : Choice{mine - 1, k - above - high, low};
    }
    __syncthreads();
    bound |= Standing{chosen.digit} << shift;
    k = chosen.wanted;
    if (k == chosen.held) break;
  }
  return {static_cast<uint64_t>(bound >> 32), static_cast<uint32_t>(bound >> 96)};
}

// A bitonic sort, the best first. Each exchange puts the better hit first, so the places up to a
// power of two need no filling.
__device__ void sort_hits(uint4* hits, uint32_t count) {
  static_assert(Sweep::kMostHits <= 2 * kCutThreads);
  for (uint32_t run = 1; run < count; run *= 2) {
    for (uint32_t apart = run; apart; apart /= 2) {
      const uint32_t low = threadIdx.x + (threadIdx.x & -apart);
      const uint32_t high = low ^ (apart == run ? 2 * run - 1 : apart);
      if (high < count) {
        const uint4 first = hits[low], second = hits[high];
        if (better(same_bits<Hit>(second), same_bits<Hit>(first))) {
          hits[low] = second;
          hits[high] = first;
        }
      }
      __syncthreads();
    }
  }
}

__global__ void __launch_bounds__(kCutThreads)
    cut_lists(const __grid_constant__ Contest contest, Hit* hits, uint32_t* counts) {
  __shared__ uint4 kept[Sweep::kMostHits];
  __shared__ uint32_t kept_count;
  const uint32_t query = blockIdx.x;
  Hit* const list = contest.lists + size_t{query} * contest.capacity;
  const unsigned long long offered = contest.lengths[query].offered;
  const uint32_t count = offered < contest.capacity ? offered : contest.capacity;
  const Hit old_bound = contest.bounds[query];  // Early, so that the trips to memory overlap.
  if (threadIdx.x == 0) kept_count = 0;
  __syncthreads();
  const Hit bound = count >= contest.k ? bound_of_best(list, count, contest.k) : Hit{};
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < count; i += kCutThreads) {
    const Hit hit = list[i];
    if (!better(bound, hit)) kept[atomicAdd(&kept_count, 1)] = same_bits<uint4>(hit);
  }
  __syncthreads();
  const uint32_t left = kept_count;
  if (hits) sort_hits(kept, left);
  Hit* const out = hits ? hits + query * contest.k : list;
  for (uint32_t i = threadIdx.x; i < left; i += kCutThreads) out[i] = same_bits<Hit>(kept[i]);
  if (threadIdx.x) return;
  if (offered > count) contest.report->overflowed = 1;
  if (hits) counts[query] = left;
  contest.lengths[query].offered = hits ? 0 : left;
  if (better(bound, old_bound)) {
    contest.bounds[query] = bound;
    contest.gates[query].floor = contest.ranking.floor(bound.merit);
  }
}

}  // namespace

void open_contest(const Contest& contest, const void* queries, DType dtype, cudaStream_t stream) {
  open_lists<<<contest.padded_count, kOpenThreads, 0, stream>>>(contest, queries, dtype);
  check(cudaGetLastError(), "launching a kernel");
}

void cut(const Contest& contest, Hit* hits, uint32_t* counts, cudaStream_t stream) {
  cut_lists<<<contest.count, kCutThreads, 0, stream>>>(contest, hits, counts);
  check(cudaGetLastError(), "launching a kernel");
}

void load_contest_kernels() {
  cudaFuncAttributes ignored;
  check(cudaFuncGetAttributes(&ignored, open_lists), "loading kernels");
  check(cudaFuncGetAttributes(&ignored, cut_lists), "loading kernels");
}

}  // namespace hotrows::cuda
