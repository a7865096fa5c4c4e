// A sweep's state on the device, and the kernels that work on it.
//
// Each query has a bound, and a list of the rows that were not below it. A scan adds to the lists.
// A cut leaves the best k in each, and raises its bound to the last of those.
#pragma once

#include "cuda/common/runtime.h"
#include "device/searcher.h"

namespace hotrows::cuda {

// A warp scores this many places at once, for this many queries.
inline constexpr uint32_t kTilePositions = 32, kTileQueries = 8;
// Tiles of queries that a warp works on side by side, if it has more than one.
inline constexpr int kBatchTiles = 4;
// A query is padded with zeros to a multiple of this.
inline constexpr uint32_t kQueryColumns = 64;

// All that a scan needs to know of a query to turn most rows away.
struct Threshold {
  float factor, floor;
};

// Apart, as the atomics on one line of the cache take turns.
struct alignas(128) ListLength {
  unsigned long long offered;  // Those past the capacity are lost.
};

// In pinned memory.
struct TopKReport {
  uint32_t overflowed;
  uint8_t not_finite[Sweep::kMostQueries];
};

struct TopKState {
  ScanRange range;
  Ranking ranking;
  Exclusions exclusions;
  uint32_t count, k;
  uint32_t padded_count;  // Queries of zeros fill the last tile, or batch of tiles.
  uint32_t columns;       // Of a query, with its padding.
  uint32_t capacity;      // Of a list.
  bool tensor_cores;
  // Floats, query after query. For tensor cores, 16-bit values in the order that lanes read them.
  void* queries;
  Threshold* thresholds;
  Hit* bounds;
  ListLength* lengths;
  Hit* lists;
  TopKReport* report;
};

// The tiles that a scan visits, as the steps from `first` to `last` of a sequence.
struct TileSequence {
  uint32_t first, last;
  uint32_t stride;
  uint32_t skip = 0;  // If not 0, every so many strides are left out, from the first on.
  uint32_t wrap = 0;  // If not 0, the number of tiles, which strides go round and round.
};

// Readies the queries, and empties the lists.
void init_top_k(const TopKState& top_k, const void* queries, DType dtype, cudaStream_t stream);
// How many times a scan goes through each row, for as many queries each time as it can take.
uint32_t passes_of(const TopKState& top_k);
void scan(const TopKState& top_k, const TileSequence& sequence, bool on_host, const Device& device,
          cudaStream_t stream);
// With `hits`, it moves each list there, best first, and keeps only the bounds.
void select_top_k(const TopKState& top_k, Hit* hits, uint32_t* counts, cudaStream_t stream);

void load_scan_kernels();
void load_top_k_kernels();

}  // namespace hotrows::cuda
