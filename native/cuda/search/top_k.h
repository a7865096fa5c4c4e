// This header defines a sweep's state on the GPU, and declares the kernels that work on it.
//
// Each query has a bound, and a list of the rows that were not worse than the bound. `scan` appends
// to the lists. `select_top_k` keeps the best k hits of each list, and raises the bound so that
// only those k reach it.
#pragma once

#include "cuda/common/runtime.h"
#include "device/searcher.h"

namespace hotrows::cuda {

// A warp scores a tile of kTilePositions positions against a tile of kTileQueries queries.
inline constexpr uint32_t kTilePositions = 32, kTileQueries = 8;
// A warp that has several tiles of queries processes this many together.
inline constexpr int kBatchTiles = 4;
// A query is padded with zeros to a multiple of this many columns.
inline constexpr uint32_t kQueryColumns = 64;

// A `Threshold` lets a scan discard most rows cheaply. It holds a query's factor, and the lowest
// gain that can still reach the query's bound.
struct Threshold {
  float factor, floor;
};

// A `ListLength` counts the hits offered to one list. Each has its own cache line, because atomics
// on one line are serialised.
struct alignas(128) ListLength {
  unsigned long long offered;  // Hits beyond the list's capacity are counted but dropped.
};

// A `TopKReport` holds the flags that the kernels set for the host. It is in pinned memory.
struct TopKReport {
  uint32_t overflowed;
  uint8_t not_finite[Sweep::kMaxQueries];
};

// A `TopKState` holds a sweep's parameters and points to its arrays on the GPU. Every search kernel
// receives it.
struct TopKState {
  ScanRange range;
  Ranking ranking;
  Exclusions exclusions;
  uint32_t count, k;
  // The number of queries, including the all-zero ones that pad the last tile or batch of tiles.
  uint32_t padded_count;
  uint32_t columns;   // The length of a padded query.
  uint32_t capacity;  // The capacity of each list.
  bool tensor_cores;
  // The queries are consecutive float32 vectors or, for tensor cores, 16-bit values in the order in
  // which lanes read them.
  void* queries;
  Threshold* thresholds;
  Hit* bounds;
  ListLength* lengths;
  Hit* lists;
  TopKReport* report;
};

// A `TileSequence` lists the tiles that a scan visits. It has the steps [first, last), and each
// step advances by `stride` tiles.
struct TileSequence {
  uint32_t first, last;
  uint32_t stride;
  // If nonzero, every `skip`th tile of the sequence is left out, starting with the first, because
  // an earlier round scanned those tiles.
  uint32_t skip = 0;
  uint32_t wrap = 0;  // If nonzero, tile numbers are taken modulo this number of tiles.
};

// Scales and lays out the queries, and empties the lists.
void init_top_k(const TopKState& top_k, const void* queries, DType dtype, cudaStream_t stream);
// Returns how many times a scan reads each row, given how many queries it can score at once.
uint32_t passes_of(const TopKState& top_k);
void scan(const TopKState& top_k, const TileSequence& sequence, bool on_host, const Device& device,
          cudaStream_t stream);
// Keeps the best k hits of each list. If `hits` is not null, it moves them there, best first, which
// empties the lists but keeps the bounds.
void select_top_k(const TopKState& top_k, Hit* hits, uint32_t* counts, cudaStream_t stream);

void load_scan_kernels();
void load_top_k_kernels();

}  // namespace hotrows::cuda
