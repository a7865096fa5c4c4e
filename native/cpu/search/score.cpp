#include "cpu/search/score.h"

#include "base/vectorise.h"
#include "cpu/common/row.h"

namespace hotrows::cpu {
namespace {

using Sums = Float8[kTileRows];

// HOTROWS_PICK selects eight of the sixteen values of two `Float8`s.
#ifdef __clang__
#define HOTROWS_PICK __builtin_shufflevector
#else
using Picks [[gnu::vector_size(32)]] = int32_t;
#define HOTROWS_PICK(a, b, ...) __builtin_shuffle(a, b, Picks{__VA_ARGS__})
#endif

// Adds up each row's eight partial sums. The order is the same for every row, so a score does not
// depend on the row's position in the tile.
void total(const Sums& sums, Float8& totals) {
  Float8 pairs[4], fours[2];
  for (int i = 0; i < 4; ++i) {
    const Float8 &a = sums[2 * i], &b = sums[2 * i + 1];
    pairs[i] = HOTROWS_PICK(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
               HOTROWS_PICK(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  }
  for (int i = 0; i < 2; ++i) {
    const Float8 &a = pairs[2 * i], &b = pairs[2 * i + 1];
    fours[i] = HOTROWS_PICK(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
               HOTROWS_PICK(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  }
  totals = HOTROWS_PICK(fours[0], fours[1], 0, 1, 2, 3, 8, 9, 10, 11) +
           HOTROWS_PICK(fours[0], fours[1], 4, 5, 6, 7, 12, 13, 14, 15);
}

#undef HOTROWS_PICK

// `add(sum, values, column)` adds eight columns of a row to its sums.
template <class Add>
void sum_rows(const float* const (&rows)[kTileRows], uint32_t dim, Float8& totals, Add add) {
  Sums sums = {};
  for (uint32_t column = 0; column < dim; column += 8) {
#pragma GCC unroll 8
    for (uint32_t r = 0; r < kTileRows; ++r) {
      add(sums[r], *reinterpret_cast<const Float8*>(rows[r] + column), column);
    }
  }
  total(sums, totals);
}

HOTROWS_VECTORISED uint64_t score_tile(Tile& tile) {
  const uint32_t dim = padded_dim(tile.shape.dim);
  const float* rows[kTileRows];
  with_row_type(tile.shape.dtype, [&]<class T>(T) {
    for (uint32_t r = 0; r < kTileRows; ++r) {
      if (std::is_same_v<T, float> && dim == tile.shape.dim) {
        rows[r] = reinterpret_cast<const float*>(tile.rows[r]);
      } else {
        widen_row<T>(tile.rows[r], tile.shape.dim, tile.widened + r * dim);
        rows[r] = tile.widened + r * dim;
      }
    }
  });
  Float8 row_factors = Float8{} + 1.0f;
  if (tile.metric == Metric::kCosine) {
    sum_rows(rows, dim, row_factors, [](Float8& sum, const Float8& x, uint32_t) { sum += x * x; });
    for (uint32_t r = 0; r < kTileRows; ++r) row_factors[r] = Ranking::row_factor(row_factors[r]);
  }
  uint64_t promising = 0;
  for (uint32_t q = 0; q < tile.count; ++q) {
    const float* query = tile.queries + size_t{q} * dim;
    Float8 gains;
    if (tile.metric == Metric::kL2) {
      sum_rows(rows, dim, gains, [&](Float8& sum, const Float8& x, uint32_t column) {
        const Float8 apart = x - *reinterpret_cast<const Float8*>(query + column);
        sum += apart * apart;
      });
    } else {
      sum_rows(rows, dim, gains, [&](Float8& sum, const Float8& x, uint32_t column) {
        sum += x * *reinterpret_cast<const Float8*>(query + column);
      });
    }
    gains = gains * tile.factors[q] * row_factors;
    // This turns an infinity into NaN, which is how `Ranking` expects an overflow.
    gains += gains * 0.0f;
    *reinterpret_cast<Float8*>(tile.gains[q]) = gains;
    const auto below = gains < tile.floors[q];
    uint64_t words[4];
    memcpy(words, &below, sizeof words);
    promising |= uint64_t{~(words[0] & words[1] & words[2] & words[3]) != 0} << q;
  }
  return promising;
}

}  // namespace

uint64_t score(Tile& tile) { return score_tile(tile); }

}  // namespace hotrows::cpu
