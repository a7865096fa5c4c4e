// How a search scores and orders rows, shared by both backends.
#pragma once

#include "base/numbers.h"

namespace hotrows {

// The values are the proto's.
enum class Metric : uint8_t { kDot, kCosine, kL2 };

// A row's place in a query's order. In both numbers, more is better.
struct alignas(16) Hit {
  uint64_t tie_break;  // From its key, so no two rows are level.
  uint32_t score_bits;
  uint32_t padding = 0;  // Kernels move a hit whole, so all of it is set.
};

HOTROWS_HOST_DEVICE bool better(const Hit& a, const Hit& b) {
  return a.score_bits != b.score_bits ? a.score_bits > b.score_bits : a.tie_break > b.tie_break;
}

// A row's gain is the sum over its columns, times its query's factor, times its own under cosine.
// That is its score or, under l2, the negative of it.
struct Ranking {
  Metric metric = Metric::kDot;
  bool unsigned_keys = false;

  // Each undoes the other.
  HOTROWS_HOST_DEVICE uint64_t tie_break(int64_t key) const { return key ^ tie_break_mask(); }
  HOTROWS_HOST_DEVICE int64_t key(uint64_t tie_break) const { return tie_break ^ tie_break_mask(); }

  // A gain that has overflowed is NaN. Its row might truly be the best, so it ranks first, and the
  // search is refused when the host meets it. Only under l2 is such a row sure to be the worst.
  HOTROWS_HOST_DEVICE uint32_t score_bits(float gain) const {
    const float most = most_gain();
    gain = gain > most ? most : gain < -most ? -most : gain;
    if (gain != gain) gain = metric == Metric::kL2 ? -FLT_MAX : FLT_MAX;
    const uint32_t bits = bit_cast<uint32_t>(gain + 0.0f);  // So that both zeros are level.
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }
  static bool overflowed(uint32_t score_bits) { return fabsf(gain(score_bits)) == FLT_MAX; }
  HOTROWS_HOST_DEVICE float score(uint32_t score_bits) const {
    return metric == Metric::kL2 ? 0.0f - gain(score_bits) : gain(score_bits);
  }
  // No gain below this has as much merit.
  HOTROWS_HOST_DEVICE float floor(uint32_t least) const {
    return least <= score_bits(-most_gain()) ? -INFINITY : gain(least);
  }

  // A row whose squared length underflows is taken for zeros, whose cosine is 0.
  HOTROWS_HOST_DEVICE static float row_factor(float squares) {
    if (squares > FLT_MAX) return NAN;
    return squares >= FLT_MIN ? 1.0f / sqrtf(squares) : 0.0f;
  }
  // The power of two that brings a query's largest magnitude to just under 2^`top`.
  HOTROWS_HOST_DEVICE static int shift_for(float largest, int top) {
    int exponent;
    frexpf(largest, &exponent);
    return top - exponent;
  }
  // Of a query that was scaled by 2^`shift`, and then had these squares.
  HOTROWS_HOST_DEVICE float query_factor(int shift, float squares) const {
    if (metric == Metric::kCosine) return row_factor(squares);
    return metric == Metric::kL2 ? -1.0f : ldexpf(1.0f, -shift);
  }

 private:
  HOTROWS_HOST_DEVICE uint64_t tie_break_mask() const {
    return unsigned_keys ? UINT64_MAX : INT64_MAX;
  }
  HOTROWS_HOST_DEVICE float most_gain() const { return metric == Metric::kCosine ? 1.0f : FLT_MAX; }
  HOTROWS_HOST_DEVICE static float gain(uint32_t score_bits) {
    return bit_cast<float>(score_bits >> 31 ? score_bits ^ 1u << 31 : ~score_bits);
  }
};

}  // namespace hotrows
