// This header defines how both backends pool a bag that is too long for one thread.
//
// Such a bag is cut into segments, which are pooled in parallel as if each were a bag. The
// segments' results are then combined in order. docs/numerics.md describes this order for users.
#pragma once

#include "device/views.h"

namespace hotrows {

inline constexpr uint32_t kMaxOrdinaryBag = 4096, kSegmentIds = 1024;

// `Segments` divides all the bags of a pool that has a long bag. An ordinary bag, even an empty
// one, is one segment. The arrays are in staging memory.
struct Segments {
  uint32_t count = 0;
  const uint32_t* offsets = nullptr;  // The position of each segment's first id, and then the end.
  const uint32_t* of_bags = nullptr;  // The number of each bag's first segment, and then `count`.
  // These carry the result so far, and the number of ids in it, of a bag that spans several slices.
  // There are two of each, because one slice can finish a bag and begin another at the same time.
  float* carried_rows = nullptr;
  uint32_t* carried_counts = nullptr;
};

// A `SegmentCombiner` turns the results of the segments [first, last) into those of their bags.
struct SegmentCombiner {
  Segments segments;  // Here, `of_bags` begins with the first bag that has one of these segments.
  uint32_t first, last;
  // Each of these segments has a row and a count of the ids that were not skipped. The row is a sum
  // even for a mean, and a maximum of no ids is minus infinity.
  const float* rows;
  const uint32_t* counts;
  uint32_t dim;
  uint32_t slice;  // The number of the job's slice.
  PoolingMode mode;

  // Computes one value of a bag's result. If the bag continues in the next slice, it saves the
  // value so far instead, and returns false.
  HOTROWS_HOST_DEVICE bool combine(uint32_t bag, uint32_t column, float& value) const {
    const uint32_t begin = segments.of_bags[bag], end = segments.of_bags[bag + 1];
    const uint32_t read_at = slice % 2, write_at = 1 - read_at;
    const bool largest = mode == PoolingMode::kMax;
    uint32_t counted = 0;
    value = largest ? -INFINITY : 0.0f;
    if (begin < first) {
      counted = segments.carried_counts[read_at];
      value = segments.carried_rows[read_at * dim + column];
    }
    const uint32_t from = (begin < first ? first : begin) - first;
    const uint32_t to = (end > last ? last : end) - first;
#ifdef __CUDA_ARCH__
#pragma unroll 32
#endif
    for (uint32_t i = from; i < to; ++i) {
      const float next = rows[size_t{i} * dim + column];
      value = !largest ? value + next : value < next ? next : value;
      counted += counts[i];
    }
    if (end > last) {
      if (column == 0) segments.carried_counts[write_at] = counted;
      segments.carried_rows[write_at * dim + column] = value;
      return false;
    }
    if (counted == 0) value = 0;
    if (counted && mode == PoolingMode::kMean) value /= static_cast<float>(counted);
    return true;
  }
};

}  // namespace hotrows
