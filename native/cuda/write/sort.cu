#include <cub/device/device_radix_sort.cuh>

#include "cuda/common/launch.cuh"
#include "cuda/write/binary_search.cuh"
#include "cuda/write/sort.h"

namespace hotrows::cuda {
namespace {

// A radix sort needs one or two launches for every 8 bits, which would be most of a small write's
// time. Up to this many pairs, a comparison sort with two launches is used instead.
constexpr uint32_t kFewPairs = 16384;
constexpr int kTileBits = 8;
constexpr uint32_t kTile = 1 << kTileBits;

// `Pairs` points to parallel arrays of keys and values.
struct Pairs {
  uint64_t* keys;
  uint32_t* values;
};

// `SortTiles` is the kernel that sorts each tile of kTile pairs in one block. Each thread finds its
// pair's position by counting the pairs of the tile that come before it.
struct SortTiles {
  static constexpr int kThreads = kTile;
  Pairs from, to;
  uint32_t count;

  __device__ void run(unsigned block) const {
    __shared__ uint64_t tile[kTile];
    const uint32_t i = thread_index<SortTiles>(block), first = block * kTile;
    const uint64_t mine = i < count ? from.keys[i] << kTileBits | threadIdx.x : UINT64_MAX;
    tile[threadIdx.x] = mine;
    __syncthreads();
    if (i >= count) return;
    uint32_t rank = 0;
#pragma unroll 32
    for (uint32_t j = 0; j < kTile; ++j) rank += tile[j] < mine;
    to.keys[first + rank] = mine >> kTileBits;
    to.values[first + rank] = from.values[i];
  }
};

// `MergeTiles` is the kernel that merges the sorted tiles. A team of kTeam threads finds one pair's
// final position: each thread binary-searches some of the tiles for the number of pairs that come
// before it.
struct MergeTiles {
  static constexpr int kThreads = 256;
  static constexpr uint32_t kTeam = 16;
  Pairs from, to;
  uint32_t count;

  __device__ void run(unsigned block) const {
    const uint32_t thread = thread_index<MergeTiles>(block), member = thread % kTeam;
    const uint32_t i = min(thread / kTeam, count - 1);
    const uint64_t key = __ldg(from.keys + i);
    uint32_t rank = 0;
    for (uint32_t first = member * kTile; first < count; first += kTeam * kTile) {
      const auto before = [&](uint32_t j) { return __ldg(from.keys + j) < key + (j < i); };
      rank += partition_point(first, min(first + kTile, count), before) - first;
    }
    for (int apart = kTeam / 2; apart; apart /= 2) rank += __shfl_xor_sync(kAllLanes, rank, apart);
    if (member != 0 || thread / kTeam >= count) return;
    to.keys[rank] = key;
    to.values[rank] = from.values[i];
  }
};

bool is_small(const Sort& s) { return s.count <= kFewPairs && s.bits + kTileBits < 64; }

void sort_few(const Sort& s, cudaStream_t stream) {
  const Pairs given{s.keys, s.values}, sorted{s.sorted_keys, s.sorted_values};
  if (s.count <= kTile) return launch(SortTiles{given, sorted, s.count}, s.count, stream);
  auto* keys = reinterpret_cast<uint64_t*>(s.workspace);
  const Pairs tiles{keys, reinterpret_cast<uint32_t*>(keys + s.count)};
  launch(SortTiles{given, tiles, s.count}, s.count, stream);
  launch(MergeTiles{tiles, sorted, s.count}, s.count * MergeTiles::kTeam, stream);
}

// Runs CUB's radix sort. With a null workspace, it only returns the workspace size that is needed.
size_t sort_pairs(const Sort& s, cudaStream_t stream) {
  size_t bytes = s.workspace_bytes;
  check(cub::DeviceRadixSort::SortPairs(s.workspace, bytes, s.keys, s.sorted_keys, s.values,
                                        s.sorted_values, s.count, 0, s.bits, stream),
        "sorting ids");
  return bytes;
}

}  // namespace

Sort Sort::allocate_from(BumpAllocator& block, uint32_t count, int bits) {
  Sort sort{count, bits};
  sort.keys = block.take<uint64_t>(count);
  sort.sorted_keys = block.take<uint64_t>(count);
  sort.values = block.take<uint32_t>(count);
  sort.sorted_values = block.take<uint32_t>(count);
  sort.workspace_bytes = is_small(sort) ? count * (sizeof *sort.keys + sizeof *sort.values)
                                        : sort_pairs(sort, nullptr);
  sort.workspace = block.take<std::byte>(sort.workspace_bytes);
  return sort;
}

void Sort::run(cudaStream_t stream) const {
  if (is_small(*this)) return sort_few(*this, stream);
  sort_pairs(*this, stream);
}

void load_sort_kernels(const Device& device, cudaStream_t stream) {
  load_kernels<SortTiles, MergeTiles>();
  // CUB's kernels have no public names, so they are loaded by running a sort.
  constexpr uint32_t kCount = 4 * kFewPairs;
  BumpAllocator sizes;
  Sort::allocate_from(sizes, kCount, 16);
  const Memory scratch = device.scratch(sizes.used(), stream);
  if (!scratch) throw std::runtime_error("it has no free memory");
  check(cudaMemsetAsync(scratch.get(), 0, sizes.used(), stream), "clearing scratch");
  BumpAllocator block(scratch.get());
  Sort::allocate_from(block, kCount, 16).run(stream);
}

}  // namespace hotrows::cuda
