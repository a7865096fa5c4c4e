// The CPU's dense ops. They run on the calling thread, and leave the other cores to lookups.
#pragma once

#include "dense/device.h"

namespace hotrows::dense::cpu {

void map(MapOp op, const View& out, std::span<const View> inputs);
void reduce(ReduceOp op, const View& out, const View& in);
void matmul(const Matmul& product);

// Values that a loop takes at once, so that they stay in the first cache.
inline constexpr int64_t kRun = 512;

// Returns `count` values side by side: where they are, or copied to `spare`.
template <class T>
const T* contiguous(const T* values, int64_t stride, int64_t count, T* spare) {
  if (stride == 1) return values;
  if (stride == 0) {
    for (int64_t i = 0; i < count; ++i) spare[i] = *values;
  } else {
    for (int64_t i = 0; i < count; ++i) spare[i] = values[i * stride];
  }
  return spare;
}

}  // namespace hotrows::dense::cpu
