// This file implements the kernels that run before, between and after a sweep's scans. Each kernel
// has one block for each query.
#include "cuda/common/launch.cuh"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {
namespace {

constexpr unsigned kInitThreads = 256;

// Combines a value from every thread of the block in a fixed order, and returns the result to all
// of them.
template <class Join>
__device__ float reduce_block(float mine, Join join) {
  __shared__ float of_warp[kInitThreads / kWarp];
  for (int apart = kWarp / 2; apart; apart /= 2) {
    mine = join(mine, __shfl_xor_sync(kAllLanes, mine, apart));
  }
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  float all = of_warp[0];
  for (unsigned warp = 1; warp < kInitThreads / kWarp; ++warp) all = join(all, of_warp[warp]);
  return all;
}

// Stores one value of a query in the scorer's layout, and returns the value after any rounding.
__device__ float store_query(const TopKState& top_k, uint32_t query, uint32_t column, float value) {
  if (!top_k.tensor_cores) {
    return static_cast<float*>(top_k.queries)[size_t{query} * top_k.columns + column] = value;
  }
  // The eight queries of a tile are interleaved in groups of 32 columns.
  const size_t at = size_t{query / kTileQueries} * kTileQueries * top_k.columns +
                    (column / 32 * kTileQueries + query % kTileQueries) * 32 + column % 32;
  if (top_k.range.rows.dtype == DType::kFloat16) {
    return widen(static_cast<Float16*>(top_k.queries)[at] = narrow<Float16>(value));
  }
  return widen(static_cast<BFloat16*>(top_k.queries)[at] = narrow<BFloat16>(value));
}

// Each block prepares one query. Its threads share the columns to check that the query is finite,
// to scale it and to store it. Thread 0 then resets the query's threshold, bound and list.
__global__ void __launch_bounds__(kInitThreads)
    init_lists(const __grid_constant__ TopKState top_k, const void* queries, DType dtype) {
  const uint32_t query = blockIdx.x, dim = top_k.range.rows.dim;
  const bool real = query < top_k.count;
  const auto given = [&](uint32_t column) {
    float value = 0;
    if (real && column < dim) {
      with_type(dtype, [&](auto zero) {
        value = widen(static_cast<const decltype(zero)*>(queries)[size_t{query} * dim + column]);
      });
    }
    return value;
  };
  // This is kept in a register, because the query may be in host memory.
  const float first = given(threadIdx.x);
  const auto value_at = [&](uint32_t column) {
    return column == threadIdx.x ? first : given(column);
  };
  float largest = 0;
  for (uint32_t column = threadIdx.x; column < dim; column += kInitThreads) {
    const float value = value_at(column);
    largest = within(value, FLT_MAX) ? fmaxf(largest, fabsf(value)) : INFINITY;
  }
  largest = reduce_block(largest, [](float a, float b) { return fmaxf(a, b); });
  const bool finite = largest <= FLT_MAX;

  // Scaling by a power of two changes only exponents. It brings any query into float16's range, and
  // under cosine it keeps the squared length within float32's range.
  const bool cosine = top_k.ranking.metric == Metric::kCosine;
  const bool to_float16 = top_k.tensor_cores && top_k.range.rows.dtype == DType::kFloat16;
  int shift =
      finite && (cosine || to_float16) ? Ranking::shift_for(largest, to_float16 ? 15 : 0) : 0;
  if (!cosine) shift = min(shift, 126);
  float squares = 0;
  for (uint32_t column = threadIdx.x; column < top_k.columns; column += kInitThreads) {
    const float value = finite ? ldexpf(value_at(column), shift) : 0;
    const float stored = store_query(top_k, query, column, value);
    squares += stored * stored;
  }
  squares = reduce_block(squares, [](float a, float b) { return a + b; });
  if (threadIdx.x) return;
  if (!finite) top_k.report->not_finite[query] = 1;
  top_k.thresholds[query] = {top_k.ranking.query_factor(shift, squares),
                             real && finite ? -INFINITY : INFINITY};
  top_k.bounds[query] = {};
  top_k.lengths[query].offered = 0;
}

constexpr unsigned kSelectThreads = 1024;
constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
static_assert(kDigits == 2 * kSelectThreads && kSelectThreads == kWarp * kWarp);

// A `SortKey` is a hit as one number, stored in the top 96 bits.
using SortKey = unsigned __int128;

__device__ SortKey sort_key_of(const Hit hit) {
  return SortKey{hit.score_bits} << 96 | SortKey{hit.tie_break} << 32;
}

// Returns the sum of `mine` over the block's earlier threads (an exclusive prefix sum).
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

// Returns a bound that exactly k of the hits reach. There must be at least k hits. This is a radix
// select: each pass builds a histogram of the next digit of the hits that match the bound so far,
// and picks the digit that contains the kth best hit.
__device__ Hit bound_of_best(const Hit* hits, uint32_t count, uint32_t k) {
  // A `Choice` is a pass's digit, with the number of hits still wanted from it and the number that
  // have it.
  struct Choice {
    uint32_t digit, wanted, matching;
  };
  __shared__ uint32_t histogram[kDigits];
  __shared__ Choice chosen;
  // Each thread handles this digit and the one below.
  const uint32_t mine = kDigits - 1 - 2 * threadIdx.x;
  SortKey bound = 0;
  for (int shift = 128 - kDigitBits; shift > 32 - kDigitBits; shift -= kDigitBits) {
    histogram[mine] = histogram[mine - 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += kSelectThreads) {
      const SortKey rest = (sort_key_of(hits[i]) ^ bound) >> shift;
      if (rest < kDigits) atomicAdd(&histogram[static_cast<uint32_t>(rest)], 1);
    }
    __syncthreads();
    const uint32_t high = histogram[mine], low = histogram[mine - 1],
                   above = sum_before(high + low);
    if (above < k && k <= above + high + low) {
      chosen = k <= above + high ? Choice{mine, k - above, high}
                                 : Choice{mine - 1, k - above - high, low};
    }
    __syncthreads();
    bound |= SortKey{chosen.digit} << shift;
    k = chosen.wanted;
    if (k == chosen.matching) break;
  }
  return {static_cast<uint64_t>(bound >> 32), static_cast<uint32_t>(bound >> 96)};
}

// Sorts hits with a bitonic sort, best first. Every exchange puts the better hit first, so the
// array needs no padding to a power of two.
__device__ void sort_hits(uint4* hits, uint32_t count) {
  static_assert(Sweep::kMaxHits <= 2 * kSelectThreads);
  for (uint32_t run = 1; run < count; run *= 2) {
    for (uint32_t apart = run; apart; apart /= 2) {
      const uint32_t low = threadIdx.x + (threadIdx.x & -apart);
      const uint32_t high = low ^ (apart == run ? 2 * run - 1 : apart);
      if (high < count) {
        const uint4 first = hits[low], second = hits[high];
        if (better(bit_cast<Hit>(second), bit_cast<Hit>(first))) {
          hits[low] = second;
          hits[high] = first;
        }
      }
      __syncthreads();
    }
  }
}

// Each block cuts one query's list down to its best k hits. It finds their bound, collects them in
// shared memory, sorts them if they are final, and raises the query's bound and threshold.
__global__ void __launch_bounds__(kSelectThreads)
    select_top_k_kernel(const __grid_constant__ TopKState top_k, Hit* hits, uint32_t* counts) {
  __shared__ uint4 kept[Sweep::kMaxHits];
  __shared__ uint32_t kept_count;
  const uint32_t query = blockIdx.x;
  Hit* const list = top_k.lists + size_t{query} * top_k.capacity;
  const unsigned long long offered = top_k.lengths[query].offered;
  const uint32_t count = offered < top_k.capacity ? offered : top_k.capacity;
  // This is loaded early, so that its latency overlaps that of other loads.
  const Hit old_bound = top_k.bounds[query];
  if (threadIdx.x == 0) kept_count = 0;
  __syncthreads();
  const Hit bound = count >= top_k.k ? bound_of_best(list, count, top_k.k) : Hit{};
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < count; i += kSelectThreads) {
    const Hit hit = list[i];
    if (!better(bound, hit)) kept[atomicAdd(&kept_count, 1)] = bit_cast<uint4>(hit);
  }
  __syncthreads();
  const uint32_t left = kept_count;
  if (hits) sort_hits(kept, left);
  Hit* const out = hits ? hits + query * top_k.k : list;
  for (uint32_t i = threadIdx.x; i < left; i += kSelectThreads) out[i] = bit_cast<Hit>(kept[i]);
  if (threadIdx.x) return;
  if (offered > count) top_k.report->overflowed = 1;
  if (hits) counts[query] = left;
  top_k.lengths[query].offered = hits ? 0 : left;
  if (better(bound, old_bound)) {
    top_k.bounds[query] = bound;
    top_k.thresholds[query].floor = top_k.ranking.floor(bound.score_bits);
  }
}

}  // namespace

void init_top_k(const TopKState& top_k, const void* queries, DType dtype, cudaStream_t stream) {
  init_lists<<<top_k.padded_count, kInitThreads, 0, stream>>>(top_k, queries, dtype);
  check(cudaGetLastError(), "launching a kernel");
}

void select_top_k(const TopKState& top_k, Hit* hits, uint32_t* counts, cudaStream_t stream) {
  select_top_k_kernel<<<top_k.count, kSelectThreads, 0, stream>>>(top_k, hits, counts);
  check(cudaGetLastError(), "launching a kernel");
}

void load_top_k_kernels() { preload(init_lists, select_top_k_kernel); }

}  // namespace hotrows::cuda
