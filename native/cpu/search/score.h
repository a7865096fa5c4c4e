// This header declares the CPU search's inner loop, which scores a few rows against every query of
// a sweep.
#pragma once

#include "device/searcher.h"

namespace hotrows::cpu {

inline constexpr uint32_t kTileRows = 8;

// `Float8` is a vector of eight floats, which needs only a float's alignment.
using Float8 [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

inline uint32_t padded_dim(uint32_t dim) { return (dim + 7) / 8 * 8; }

// A `Tile` holds the inputs and outputs for scoring kTileRows rows. `Ranking` defines gains,
// factors and floors.
struct Tile {
  RowsView shape;
  Metric metric;
  uint32_t count;        // The number of queries.
  const float* queries;  // The queries and `widened` are padded with zeros to `padded_dim`.
  const float* factors;
  float* widened;  // Scratch space for the rows as float32.
  const std::byte* rows[kTileRows];
  float floors[Sweep::kMaxQueries];
  float gains[Sweep::kMaxQueries][kTileRows];
};

// Fills `gains`, and returns a mask with a bit for each query that has a gain that is not below its
// floor.
uint64_t score(Tile& tile);

}  // namespace hotrows::cpu
