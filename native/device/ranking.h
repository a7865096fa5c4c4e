// This header defines how a search scores and orders rows, for both backends.
#pragma once

#include "base/numbers.h"

namespace hotrows {

// A `Metric` is a search's measure of similarity. The numbers match the proto's.
enum class Metric : uint8_t { kDot, kCosine, kL2 };

// A `Hit` is a row's sort key for one query. Hits are ordered by `score_bits` and then by
// `tie_break`, and larger is better in both.
struct alignas(16) Hit {
  uint64_t tie_break;  // This is derived from the row's key, so no two hits are equal.
  uint32_t score_bits;
  uint32_t padding = 0;  // Kernels copy a hit as a whole, so every byte is initialised.
};

HOTROWS_HOST_DEVICE bool better(const Hit& a, const Hit& b) {
  return a.score_bits != b.score_bits ? a.score_bits > b.score_bits : a.tie_break > b.tie_break;
}

// A `Ranking` converts between scores and hits. It works with gains, for which larger is always
// better: a gain is the score or, under l2, the negated score. Backends compute it as a sum over
// the row's columns, times the query's factor, times the row's factor under cosine.
struct Ranking {
  Metric metric = Metric::kDot;
  bool unsigned_keys = false;

  // These two functions are inverses of each other.
  HOTROWS_HOST_DEVICE uint64_t tie_break(int64_t key) const { return key ^ tie_break_mask(); }
  HOTROWS_HOST_DEVICE int64_t key(uint64_t tie_break) const { return tie_break ^ tie_break_mask(); }

  // Maps a gain to an integer with the same order. A gain that overflowed arrives as NaN. Such a
  // row might be the best, so it ranks first, and the host rejects the search when it sees that
  // hit. Under l2 the row is certain to be the worst, so it ranks last.
  HOTROWS_HOST_DEVICE uint32_t score_bits(float gain) const {
    const float most = max_gain();
    gain = gain > most ? most : gain < -most ? -most : gain;
    if (gain != gain) gain = metric == Metric::kL2 ? -FLT_MAX : FLT_MAX;
    const uint32_t bits = bit_cast<uint32_t>(gain + 0.0f);  // Adding 0 makes -0 and +0 equal.
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }
  static bool overflowed(uint32_t score_bits) { return fabsf(gain(score_bits)) == FLT_MAX; }
  HOTROWS_HOST_DEVICE float score(uint32_t score_bits) const {
    return metric == Metric::kL2 ? 0.0f - gain(score_bits) : gain(score_bits);
  }
  // Returns a threshold: any gain below it has `score_bits` below `least`.
  HOTROWS_HOST_DEVICE float floor(uint32_t least) const {
    return least <= score_bits(-max_gain()) ? -INFINITY : gain(least);
  }

  // Returns 1 / length for cosine. A row whose squared length underflows counts as a zero vector,
  // whose cosine is 0.
  HOTROWS_HOST_DEVICE static float row_factor(float squares) {
    if (squares > FLT_MAX) return NAN;
    return squares >= FLT_MIN ? 1.0f / sqrtf(squares) : 0.0f;
  }
  // Returns the exponent of the power of two that scales `largest` to just under 2^`top`.
  HOTROWS_HOST_DEVICE static int shift_for(float largest, int top) {
    int exponent;
    frexpf(largest, &exponent);
    return top - exponent;
  }
  // Returns the factor of a query that was scaled by 2^`shift`. `squares` is its squared length
  // after scaling.
  HOTROWS_HOST_DEVICE float query_factor(int shift, float squares) const {
    if (metric == Metric::kCosine) return row_factor(squares);
    return metric == Metric::kL2 ? -1.0f : ldexpf(1.0f, -shift);
  }

 private:
  HOTROWS_HOST_DEVICE uint64_t tie_break_mask() const {
    return unsigned_keys ? UINT64_MAX : INT64_MAX;
  }
  HOTROWS_HOST_DEVICE float max_gain() const { return metric == Metric::kCosine ? 1.0f : FLT_MAX; }
  HOTROWS_HOST_DEVICE static float gain(uint32_t score_bits) {
    return bit_cast<float>(score_bits >> 31 ? score_bits ^ 1u << 31 : ~score_bits);
  }
};

}  // namespace hotrows
