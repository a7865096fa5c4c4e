// This header declares the CPU's dense ops. They run on the calling thread, which leaves the other
// cores to lookups. They throw Timeout if the thread's request is cancelled meanwhile.
#pragma once

#include "dense/cancellation.h"
#include "dense/device.h"

namespace hotrows::dense::cpu {

void map(MapOp op, const View& out, std::span<const View> inputs);
void reduce(ReduceOp op, const View& out, const View& in);
void matmul(const Matmul& product);

// Loops process this many values at a time, so that the values stay in the L1 cache.
inline constexpr int64_t kRun = 512;

// Returns a pointer to `count` contiguous values. Strided values are first copied to `spare`.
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
