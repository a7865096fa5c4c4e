// The gains of a few rows for each query of a sweep.
#pragma once

#include "device/searcher.h"

namespace hotrows::cpu {

inline constexpr uint32_t kTileRows = 8;

// Eight floats. It may be at any float's address.
using Float8 [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

inline uint32_t padded_dim(uint32_t dim) { return (dim + 7) / 8 * 8; }

struct Tile {
  RowsView shape;
  Metric metric;
  uint32_t count;        // Of queries.
  const float* queries;  // These and `widened` have zeros up to the padded dim.
  const float* factors;
  float* widened;  // Room for the rows as float32.
  const std::byte* rows[kTileRows];
  float floors[Sweep::kMostQueries];
  float gains[Sweep::kMostQueries][kTileRows];
};

// Fills the gains, and returns a bit for each query that has any not below its floor.
uint64_t score(Tile& tile);

}  // namespace hotrows::cpu
