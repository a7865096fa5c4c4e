// The kernel that streams a table's rows past a sweep's queries.
#include "cuda/scorers.cuh"

namespace hotrows::cuda {
namespace {

constexpr unsigned kScanWarps = 4, kScanThreads = kScanWarps * kWarp;

// A tile's gains by query and row. The padding spreads a warp's writes over all banks.
using TileGains = float[kTileQueries][kTilePlaces + 4];

// The rare way, for a tile with a gain that is not below its floor. Here each lane has one row.
__device__ __noinline__ void enter_lists(const Contest& contest, const TileGains& gains,
                                         uint32_t first_query, int64_t key, bool held) {
  const unsigned lane = threadIdx.x % kWarp;
  const uint32_t count = min(contest.count - first_query, kTileQueries);
  const auto hit_for = [&](uint32_t q) {
    return Hit{contest.ranking.tie(key), contest.ranking.merit(gains[q][lane])};
  };
  // Lane q takes room in the list of query q for all its entrants, so the atomics overlap.
  unsigned entrants = 0;
  for (uint32_t q = 0; q < count; ++q) {
    const bool enters = held && !better(contest.bounds[first_query + q], hit_for(q)) &&
                        !contest.exclusions.has(first_query + q, key);
    const unsigned all = __ballot_sync(kAllLanes, enters);
    if (lane == q) entrants = all;
  }
  uint32_t start = 0;
  if (entrants) {
    const auto before = atomicAdd(&contest.lengths[first_query + lane].offered, __popc(entrants));
    start = before < contest.capacity ? before : contest.capacity;
  }
  for (unsigned left = __ballot_sync(kAllLanes, entrants); left; left &= left - 1) {
    const uint32_t q = __ffs(left) - 1;
    const unsigned all = __shfl_sync(kAllLanes, entrants, q);
    const uint32_t at = __shfl_sync(kAllLanes, start, q) + __popc(all & ((1u << lane) - 1));
    if (all >> lane & 1 && at < contest.capacity) {
      contest.lists[size_t{first_query + q} * contest.capacity + at] = hit_for(q);
    }
  }
}

__device__ uint64_t tile_at(const Route& route, uint32_t step) {
  if (route.wrap) return uint64_t{step} * route.stride % route.wrap;
  return uint64_t{route.skip ? step + step / (route.skip - 1) + 1 : step} * route.stride;
}

// Warps work alone, a tile at a time. The grid's second axis shares the queries out.
template <class Scorer>
__global__ void __launch_bounds__(kScanThreads, Scorer::kResident)
    scan_tiles(const __grid_constant__ Contest contest, const Route route) {
  constexpr uint32_t kQueries = Scorer::kTiles * kTileQueries;
  __shared__ TileGains spilled[kScanWarps];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, quad = lane / 4;
  const Places& places = contest.places;
  for (uint32_t step = route.first + blockIdx.x * kScanWarps + warp; step < route.last;
       step += gridDim.x * kScanWarps) {
    const Places::Held held = places.at(places.first + tile_at(route, step) * kTilePlaces + lane);
    const auto mine =
        reinterpret_cast<uintptr_t>(held.tenant ? places.rows.at(held.tenant - 1) : nullptr);
    QuadRows rows;
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      rows[r] = reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, mine, quad + 8 * r));
    }
    for (uint32_t first = blockIdx.y * kQueries; first < contest.count;
         first += gridDim.y * kQueries) {
      QuadSums<Scorer::kTiles> sums;
      Scorer::sum(contest, rows, first, sums);
      float factors[kQuadRows] = {1, 1, 1, 1};
      if (contest.ranking.metric == Metric::kCosine) {
#pragma unroll
        for (int r = 0; r < kQuadRows; ++r) {
          float squares = sums.squares[r];
          squares += __shfl_xor_sync(kAllLanes, squares, 2);
          factors[r] = Ranking::row_factor(squares + __shfl_xor_sync(kAllLanes, squares, 1));
        }
      }
#pragma unroll
      for (int tile = 0; tile < Scorer::kTiles; ++tile) {
        const uint32_t query = first + tile * kTileQueries;
        if (tile && query >= contest.count) break;
        const float4 both =
            __ldg(reinterpret_cast<const float4*>(contest.gates + query) + lane % 4);
        const Gate gates[] = {{both.x, both.y}, {both.z, both.w}};
        float gains[kQuadRows][2];
        bool promising = false;
#pragma unroll
        for (int i = 0; i < 2 * kQuadRows; ++i) {
          const int r = i / 2, q = i % 2;
          gains[r][q] = sums.of[tile][r][q] * gates[q].factor * factors[r];
          promising |= rows[r] && !(gains[r][q] < gates[q].floor);
        }
        if (!__any_sync(kAllLanes, promising)) continue;
#pragma unroll
        for (int i = 0; i < 2 * kQuadRows; ++i) {
          spilled[warp][lane % 4 * 2 + i % 2][quad + i / 2 * 8] = gains[i / 2][i % 2];
        }
        __syncwarp();
        enter_lists(contest, spilled[warp], query, held.key, held.tenant);
        __syncwarp();
      }
    }
  }
}

using ScanKernel = void (*)(Contest, Route);

constexpr int kWideTiles = Sweep::kMostQueries / kTileQueries;

// A wide kernel takes all of a sweep's queries at once. It gives the same bits as a narrow one.
ScanKernel scan_kernel(DType dtype, bool tensor_cores, bool wide) {
  ScanKernel kernel;
  with_row_type(dtype, [&]<class T>(T) {
    kernel = scan_tiles<PlainScorer<T>>;
    if constexpr (sizeof(T) == 2) {
      if (tensor_cores) {
        kernel = wide ? scan_tiles<TensorScorer<T, kWideTiles>> : scan_tiles<TensorScorer<T, 1>>;
      }
    }
  });
  return kernel;
}

}  // namespace

uint32_t passes_of(const Contest& contest) {
  return contest.tensor_cores ? 1 : divide_up(contest.count, kTileQueries);
}

void scan(const Contest& contest, const Route& route, bool on_host, const Device& device,
          cudaStream_t stream) {
  // Of rows, for each place. A warp takes about the first before its block makes room for another,
  // which a lookup's is first in line for. Past the second, even one tile takes too long.
  constexpr uint64_t kBytesOfTurn = 512;
  constexpr uint64_t kLongRowBytes = 2048;
  // Enough to keep the bus busy. More would queue there, ahead of the ids and rows of lookups.
  constexpr uint64_t kBusBlocks = 64;

  const RowsView& rows = contest.places.rows;
  const uint64_t processors = device.properties().multiProcessorCount;
  const uint32_t query_tiles = divide_up(contest.count, kTileQueries);
  uint64_t blocks = divide_up(route.last - route.first, kScanWarps);
  // A few tiles fill more of the GPU if their queries are shared out too.
  const bool shares = !on_host && blocks * query_tiles <= 2 * processors;
  const uint64_t bytes = rows.row_bytes() * passes_of(contest);
  if (on_host) {
    blocks = std::min(blocks, kBusBlocks);
  } else if (bytes > kLongRowBytes) {
    blocks = std::min(blocks, 2 * processors);  // These stay, and leave room beside them.
  } else {
    const uint64_t turns = std::clamp<uint64_t>(kBytesOfTurn / bytes, 1, 64);
    blocks = std::min(blocks, std::max(divide_up(blocks, turns), 16 * processors));
  }
  const ScanKernel kernel =
      scan_kernel(rows.dtype, contest.tensor_cores, query_tiles > 1 && !shares);
  kernel<<<dim3(blocks, shares ? query_tiles : 1), kScanThreads, 0, stream>>>(contest, route);
  check(cudaGetLastError(), "launching a kernel");
}

void load_scan_kernels() {
  cudaFuncAttributes ignored;
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8}) {
    for (ScanKernel kernel : {scan_kernel(dtype, false, false), scan_kernel(dtype, true, false),
                              scan_kernel(dtype, true, true)}) {
      check(cudaFuncGetAttributes(&ignored, kernel), "loading kernels");
    }
  }
}

}  // namespace hotrows::cuda
