#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.cuh"
#include "cuda/common/lengths.h"
#include "device/long_bags.h"

namespace hotrows::cuda {
namespace {

// `ScanLengths` is the kernel that computes offsets. Each block takes one row of lengths, a tile at
// a time, and each thread takes kDepth consecutive lengths of a tile.
struct ScanLengths {
  static constexpr int kThreads = 512, kDepth = 8;
  // There are at most 2^30 lengths, so their sum cannot overflow with this limit on each.
  static constexpr uint64_t kLongest = uint64_t{1} << 31;
  const int64_t* lengths;
  uint32_t* offsets;
  uint64_t *sums, *has_long_bag;
  uint32_t bags;
  uint32_t begin, end;  // The kernel covers these bags, and continues the sums of the earlier ones.

  __device__ void run(unsigned block) const {
    using Scan = cub::BlockScan<uint64_t, kThreads>;
    __shared__ typename Scan::TempStorage storage;
    const int64_t* const from = lengths + uint64_t{block} * bags;
    uint32_t* const to = offsets + uint64_t{block} * (bags + 1);
    uint64_t sum = begin ? sums[block] : 0;
    bool any_long = false;
    for (uint32_t tile = begin; tile < end; tile += kThreads * kDepth) {
      const uint32_t first = tile + threadIdx.x * kDepth;
      uint64_t ends[kDepth], tile_sum;
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const uint64_t length = first + d < end ? from[first + d] : 0;
        ends[d] = length < kLongest ? length : kLongest;
        any_long |= length > kMaxOrdinaryBag;
      }
      Scan(storage).InclusiveSum(ends, ends, tile_sum);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (first + d < end) to[first + d + 1] = static_cast<uint32_t>(sum + ends[d]);
      }
      sum += tile_sum;
      __syncthreads();  // The next tile uses `storage` again.
    }
    if (any_long) *has_long_bag = 1;
    if (threadIdx.x != 0) return;
    to[0] = 0;
    sums[block] = sum;
  }
};

}  // namespace

void scan_lengths(const int64_t* lengths, uint32_t bags, uint32_t* offsets,
                  std::span<uint64_t> sums, uint64_t* has_long_bag, cudaStream_t stream) {
  constexpr uint32_t kBagsPerKernel = 1 << 20;
  uint32_t begin = 0;
  do {
    const uint32_t end = std::min(begin + kBagsPerKernel, bags);
    launch(ScanLengths{lengths, offsets, sums.data(), has_long_bag, bags, begin, end},
           sums.size() * ScanLengths::kThreads, stream);
    begin = end;
  } while (begin < bags);
}

void load_length_kernels() { load_kernels<ScanLengths>(); }

}  // namespace hotrows::cuda
