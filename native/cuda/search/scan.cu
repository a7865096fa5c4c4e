// The kernel that streams a table's rows past a sweep's queries.
#include "cuda/search/candidates.cuh"
#include "cuda/search/scorers.cuh"

namespace hotrows::cuda {
namespace {

constexpr unsigned kScanWarps = 4, kScanThreads = kScanWarps * kWarp;

// Gives a warp the rows of its share of a route, one for each lane at a time.
class Feed {
 public:
  using Pile = Places::Held[2 * kWarp];

  // A block has `turns` consecutive steps for each of its warps.
  __device__ Feed(const Route& route, uint32_t turns)
      : step_(route.first + blockIdx.x * kScanWarps * turns + threadIdx.x / kWarp),
        end_(min(route.last, step_ + kScanWarps * turns)) {}

  // False at the end.
  __device__ bool next(const Places& places, const Route& route, Pile& pile, Places::Held& held) {
    if (!places.cells) {
      if (step_ >= end_) return false;
      held = take_step(places, route);
      return true;
    }
    // About half of an index's cells are free, and their lanes would work for nothing.
    while (piled_ < kWarp && step_ < end_) {
      const Places::Held found = take_step(places, route);
      const unsigned holding = __ballot_sync(kAllLanes, found.tenant);
      if (found.tenant) pile[piled_ + lanes_before(holding)] = found;
      piled_ += __popc(holding);
    }
    const uint32_t lane = threadIdx.x % kWarp, taken = min(piled_, kWarp);
    piled_ -= taken;
    __syncwarp();
    held = lane < taken ? pile[piled_ + lane] : Places::Held{};
    __syncwarp();
    return taken;
  }

 private:
  __device__ Places::Held take_step(const Places& places, const Route& route) {
    const uint64_t nth = route.skip ? step_ + step_ / (route.skip - 1) + 1 : step_;
    const uint64_t tile = route.wrap ? nth * route.stride % route.wrap : nth * route.stride;
    step_ += kScanWarps;
    return places.at(places.first + tile * kTilePlaces + threadIdx.x % kWarp);
  }

  uint32_t step_, end_, piled_ = 0;
};

// Turns the sums for some tiles of queries into gains, and queues the few that pass their gates.
template <int kTiles>
__device__ void judge(const Contest& contest, const QuadSums<kTiles>& sums, const QuadRows& rows,
                      uint32_t first_query, Places::Held held, Entrants& entrants,
                      uint32_t& queued) {
  const unsigned lane = threadIdx.x % kWarp, quad = lane / 4, pair = lane % 4 * 2;
  float factors[kQuadRows] = {1, 1, 1, 1};
  if (contest.ranking.metric == Metric::kCosine) {
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      const float half = sums.squares[r] + __shfl_xor_sync(kAllLanes, sums.squares[r], 2);
      factors[r] = Ranking::row_factor(half + __shfl_xor_sync(kAllLanes, half, 1));
    }
  }
  const auto gain = [&](int tile, int r, int q, const Gate& gate) {
    const float product = sums.of[tile][r][q] * gate.factor * factors[r];
    return fmaf(product, 0.0f, product);  // This turns an infinity into NaN, as Ranking wants.
  };
  constexpr int kAtOnce = std::min(kTiles, kBatchTiles);
#pragma unroll
  for (int first = 0; first < kTiles; first += kAtOnce) {
    const uint32_t query = first_query + first * kTileQueries;
    if (first && query >= contest.count) break;
    Gate gates[kAtOnce][2];
    unsigned passed = 0;  // A bit for each query.
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      const float4 both =
          __ldg(reinterpret_cast<const float4*>(contest.gates + query + t * kTileQueries + pair));
      gates[t][0] = {both.x, both.y};
      gates[t][1] = {both.z, both.w};
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        bool passes = false;
#pragma unroll
        for (int r = 0; r < kQuadRows; ++r) {
          passes |= rows[r] && !(gain(first + t, r, q, gates[t][q]) < gates[t][q].floor);
        }
        if (passes) passed |= 1u << (t * kTileQueries + q);
      }
    }
    passed = __reduce_or_sync(kAllLanes, passed << pair);
    // A query that is only padding lets NaN through, like any other.
    if (const uint32_t real = contest.count - query; real < 32) passed &= (1u << real) - 1;
    if (!passed) continue;
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      const unsigned wanted = passed >> t * kTileQueries & 0xff;
      if (!wanted) continue;
#pragma unroll
      for (int i = 0; i < 2 * kQuadRows; ++i) {
        const int r = i / 2, q = i % 2;
        entrants.gains[pair + q][quad + 8 * r] = gain(first + t, r, q, gates[t][q]);
      }
      if (quad < 2) entrants.floors[pair + quad] = quad ? gates[t][1].floor : gates[t][0].floor;
      queued = entrants.add(contest, queued, query + t * kTileQueries, wanted, held);
    }
  }
}

// Warps work alone. The grid's second axis shares the queries out.
template <class Scorer>
__global__ void __launch_bounds__(kScanThreads, Scorer::kResident)
    scan_tiles(const __grid_constant__ Contest contest, const Route route, uint32_t turns) {
  constexpr uint32_t kQueries = Scorer::kTiles * kTileQueries;
  __shared__ Feed::Pile piles[kScanWarps];
  __shared__ Entrants entrants[kScanWarps];
  const unsigned warp = threadIdx.x / kWarp, quad = threadIdx.x % kWarp / 4;
  Feed feed(route, turns);
  uint32_t queued = 0;
  for (Places::Held held; feed.next(contest.places, route, piles[warp], held);) {
    const std::byte* mine = held.tenant ? contest.places.rows.at(held.tenant - 1) : nullptr;
    QuadRows rows;
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      rows[r] = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(mine), quad + 8 * r));
    }
    for (uint32_t first = blockIdx.y * kQueries; first < contest.count;
         first += gridDim.y * kQueries) {
      QuadSums<Scorer::kTiles> sums;
      Scorer::sum(contest, rows, first, sums);
      judge(contest, sums, rows, first, held, entrants[warp], queued);
    }
  }
  if (queued) entrants[warp].enter(contest, 0, queued);
}

using ScanKernel = void (*)(Contest, Route, uint32_t);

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
  // Of rows, for each lane. A warp takes about the first before its block makes room for another,
  // which a lookup's is first in line for. Past the second, even one turn takes too long.
  constexpr uint64_t kBlockLifeBytes = 512;
  constexpr uint64_t kLongRowBytes = 2048;
  // Enough to keep the bus busy. More would queue there, ahead of the ids and rows of lookups.
  constexpr uint64_t kBusBlocks = 64;

  const RowsView& rows = contest.places.rows;
  const uint64_t processors = device.properties().multiProcessorCount;
  const uint32_t query_tiles = divide_up(contest.count, kTileQueries);
  const uint64_t all_turns = divide_up(route.last - route.first, kScanWarps);
  // A few tiles fill more of the GPU if their queries are shared out too.
  const bool shares = !on_host && all_turns * query_tiles <= 2 * processors;
  const uint64_t bytes = rows.row_bytes() * passes_of(contest);
  uint64_t turns;
  if (on_host || bytes > kLongRowBytes) {
    // These blocks stay to the end, and are few enough to leave room beside them.
    turns = divide_up(all_turns, on_host ? kBusBlocks : 2 * processors);
  } else {
    // It takes a few turns in an index to fill a warp.
    turns = std::clamp<uint64_t>(kBlockLifeBytes / bytes, 1, 16) * (contest.places.cells ? 3 : 1);
    turns = std::min(turns, divide_up(all_turns, 16 * processors));
  }
  const dim3 grid(divide_up(all_turns, turns), shares ? query_tiles : 1);
  const ScanKernel kernel =
      scan_kernel(rows.dtype, contest.tensor_cores, query_tiles > 1 && !shares);
  kernel<<<grid, kScanThreads, 0, stream>>>(contest, route, turns);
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
