// This file implements the scan kernel, which scores a table's rows against a sweep's queries.
#include "cuda/search/candidates.cuh"
#include "cuda/search/scorers.cuh"

namespace hotrows::cuda {
namespace {

constexpr unsigned kScanWarps = 4, kScanThreads = kScanWarps * kWarp;

// A `RowFeeder` steps through a warp's share of a `TileSequence`, and gives each lane one row at a
// time.
class RowFeeder {
 public:
  using RowBuffer = ScanRange::KeyAndSlot[2 * kWarp];

  // A block covers `steps_per_warp` * kScanWarps consecutive steps, which its warps interleave.
  __device__ RowFeeder(const TileSequence& sequence, uint32_t steps_per_warp)
      : step_(sequence.first + blockIdx.x * kScanWarps * steps_per_warp + threadIdx.x / kWarp),
        end_(min(sequence.last, step_ + kScanWarps * steps_per_warp)) {}

  // Sets `item` to this lane's next row, if any. It returns false when the warp has no more rows.
  __device__ bool next(const ScanRange& range, const TileSequence& sequence, RowBuffer& buffer,
                       ScanRange::KeyAndSlot& item) {
    if (!range.cells) {
      if (step_ >= end_) return false;
      item = take_step(range, sequence);
      return true;
    }
    // About half of an index's cells are free, so the occupied cells are compacted in `buffer` to
    // keep all lanes busy.
    while (buffered_ < kWarp && step_ < end_) {
      const ScanRange::KeyAndSlot found = take_step(range, sequence);
      const unsigned occupied = __ballot_sync(kAllLanes, found.slot_plus_one);
      if (found.slot_plus_one) buffer[buffered_ + lanes_before(occupied)] = found;
      buffered_ += __popc(occupied);
    }
    const uint32_t lane = threadIdx.x % kWarp, taken = min(buffered_, kWarp);
    buffered_ -= taken;
    __syncwarp();
    item = lane < taken ? buffer[buffered_ + lane] : ScanRange::KeyAndSlot{};
    __syncwarp();
    return taken;
  }

 private:
  __device__ ScanRange::KeyAndSlot take_step(const ScanRange& range, const TileSequence& sequence) {
    const uint64_t nth = sequence.skip ? step_ + step_ / (sequence.skip - 1) + 1 : step_;
    const uint64_t tile =
        sequence.wrap ? nth * sequence.stride % sequence.wrap : nth * sequence.stride;
    step_ += kScanWarps;
    return range.at(range.first + tile * kTilePositions + threadIdx.x % kWarp);
  }

  uint32_t step_, end_, buffered_ = 0;
};

// Turns the sums for some tiles of queries into gains, and queues the few rows that pass their
// queries' thresholds.
template <int kTiles>
__device__ void filter_tile(const TopKState& top_k, const QuadSums<kTiles>& sums,
                            const QuadRows& rows, uint32_t first_query, ScanRange::KeyAndSlot item,
                            CandidateQueue& candidates, uint32_t& queued) {
  const unsigned lane = threadIdx.x % kWarp, quad = lane / 4, pair = lane % 4 * 2;
  float factors[kQuadRows] = {1, 1, 1, 1};
  if (top_k.ranking.metric == Metric::kCosine) {
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      const float half = sums.squares[r] + __shfl_xor_sync(kAllLanes, sums.squares[r], 2);
      factors[r] = Ranking::row_factor(half + __shfl_xor_sync(kAllLanes, half, 1));
    }
  }
  const auto gain = [&](int tile, int r, int q, const Threshold& threshold) {
    const float product = sums.of[tile][r][q] * threshold.factor * factors[r];
    // This turns an infinity into NaN, which is how `Ranking` expects an overflow.
    return fmaf(product, 0.0f, product);
  };
  constexpr int kAtOnce = std::min(kTiles, kBatchTiles);
#pragma unroll
  for (int first = 0; first < kTiles; first += kAtOnce) {
    const uint32_t query = first_query + first * kTileQueries;
    if (first && query >= top_k.count) break;
    Threshold thresholds[kAtOnce][2];
    unsigned passed = 0;  // This has a bit for each query that some row passed.
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      const float4 both = __ldg(
          reinterpret_cast<const float4*>(top_k.thresholds + query + t * kTileQueries + pair));
      thresholds[t][0] = {both.x, both.y};
      thresholds[t][1] = {both.z, both.w};
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        bool passes = false;
#pragma unroll
        for (int r = 0; r < kQuadRows; ++r) {
          passes |= rows[r] && !(gain(first + t, r, q, thresholds[t][q]) < thresholds[t][q].floor);
        }
        if (passes) passed |= 1u << (t * kTileQueries + q);
      }
    }
    passed = __reduce_or_sync(kAllLanes, passed << pair);
    // Mask out the padding queries, because a NaN gain passes even their infinite floors.
    if (const uint32_t real = top_k.count - query; real < 32) passed &= (1u << real) - 1;
    if (!passed) continue;
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      const unsigned wanted = passed >> t * kTileQueries & 0xff;
      if (!wanted) continue;
#pragma unroll
      for (int i = 0; i < 2 * kQuadRows; ++i) {
        const int r = i / 2, q = i % 2;
        candidates.gains[pair + q][quad + 8 * r] = gain(first + t, r, q, thresholds[t][q]);
      }
      if (quad < 2)
        candidates.floors[pair + quad] = quad ? thresholds[t][1].floor : thresholds[t][0].floor;
      queued = candidates.add(top_k, queued, query + t * kTileQueries, wanted, item);
    }
  }
}

// Each warp works independently: it takes 32 rows at a time, scores them against the queries, and
// queues the promising ones. The grid's y axis divides the queries among blocks.
template <class Scorer>
__global__ void __launch_bounds__(kScanThreads, Scorer::kResident)
    scan_tiles(const __grid_constant__ TopKState top_k, const TileSequence sequence,
               uint32_t steps_per_warp) {
  constexpr uint32_t kQueries = Scorer::kTiles * kTileQueries;
  __shared__ RowFeeder::RowBuffer buffers[kScanWarps];
  __shared__ CandidateQueue candidates[kScanWarps];
  const unsigned warp = threadIdx.x / kWarp, quad = threadIdx.x % kWarp / 4;
  RowFeeder feeder(sequence, steps_per_warp);
  uint32_t queued = 0;
  for (ScanRange::KeyAndSlot item; feeder.next(top_k.range, sequence, buffers[warp], item);) {
    const std::byte* mine =
        item.slot_plus_one ? top_k.range.rows.at(item.slot_plus_one - 1) : nullptr;
    QuadRows rows;
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      rows[r] = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(mine), quad + 8 * r));
    }
    for (uint32_t first = blockIdx.y * kQueries; first < top_k.count;
         first += gridDim.y * kQueries) {
      QuadSums<Scorer::kTiles> sums;
      Scorer::sum(top_k, rows, first, sums);
      filter_tile(top_k, sums, rows, first, item, candidates[warp], queued);
    }
  }
  if (queued) candidates[warp].flush(top_k, 0, queued);
}

using ScanKernel = void (*)(TopKState, TileSequence, uint32_t);

constexpr int kWideTiles = Sweep::kMaxQueries / kTileQueries;

// Selects the kernel. A wide kernel scores all of a sweep's queries in one pass, and gives the same
// bits as a narrow one.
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

uint32_t passes_of(const TopKState& top_k) {
  return top_k.tensor_cores ? 1 : divide_up(top_k.count, kTileQueries);
}

void scan(const TopKState& top_k, const TileSequence& sequence, bool on_host, const Device& device,
          cudaStream_t stream) {
  // Both limits are in bytes of rows for each lane. A block ends after about kBlockLifeBytes, so
  // that a waiting lookup, which has a higher priority, soon gets its multiprocessor. Above
  // kLongRowBytes, even one step would keep a lookup waiting too long.
  constexpr uint64_t kBlockLifeBytes = 512;
  constexpr uint64_t kLongRowBytes = 2048;
  // This many blocks keep the PCIe bus busy for a host table. More would queue on the bus, ahead of
  // the ids and rows of lookups.
  constexpr uint64_t kBusBlocks = 64;

  const RowsView& rows = top_k.range.rows;
  const uint64_t processors = device.properties().multiProcessorCount;
  const uint32_t query_tiles = divide_up(top_k.count, kTileQueries);
  const uint64_t total_steps = divide_up(sequence.last - sequence.first, kScanWarps);
  // A scan of few tiles fills more of the GPU if the queries are also divided among blocks.
  const bool shares = !on_host && total_steps * query_tiles <= 2 * processors;
  const uint64_t bytes = rows.row_bytes() * passes_of(top_k);
  uint64_t steps_per_warp;
  if (on_host || bytes > kLongRowBytes) {
    // These blocks run for the whole scan, but are few enough to leave room for lookups.
    steps_per_warp = divide_up(total_steps, on_host ? kBusBlocks : 2 * processors);
  } else {
    // An index has free cells, so a warp needs a few steps to collect 32 rows.
    steps_per_warp =
        std::clamp<uint64_t>(kBlockLifeBytes / bytes, 1, 16) * (top_k.range.cells ? 3 : 1);
    steps_per_warp = std::min(steps_per_warp, divide_up(total_steps, 16 * processors));
  }
  const dim3 grid(divide_up(total_steps, steps_per_warp), shares ? query_tiles : 1);
  const ScanKernel kernel = scan_kernel(rows.dtype, top_k.tensor_cores, query_tiles > 1 && !shares);
  kernel<<<grid, kScanThreads, 0, stream>>>(top_k, sequence, steps_per_warp);
  check(cudaGetLastError(), "launching a kernel");
}

void load_scan_kernels() {
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8}) {
    preload(scan_kernel(dtype, false, false), scan_kernel(dtype, true, false),
            scan_kernel(dtype, true, true));
  }
}

}  // namespace hotrows::cuda
