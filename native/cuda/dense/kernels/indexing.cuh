// This header defines the helpers that dense kernels share for strided indexing and for launches.
#pragma once

#include <bit>

#include "base/format.h"
#include "cuda/common/launch.cuh"
#include "cuda/dense/kernels/kernels.h"

namespace hotrows::dense::gpu {

using cuda::divide_up, cuda::preload;

constexpr unsigned kThreads = 256;

// A `Pack` holds values that are loaded or stored with one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T values[kCount];
};

// A `Divisor` divides numbers below 2^63 by a fixed value with a multiplication (Granlund and
// Montgomery's method), because a GPU has no integer divider. `into(n)` returns n / value.
struct Divisor {
  uint64_t value = 1, magic = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(uint64_t divisor) : value(divisor), shift(std::bit_width(divisor - 1)) {
    magic = (static_cast<unsigned __int128>((uint64_t{1} << shift) - divisor) << 64) / divisor + 1;
  }
  __device__ uint64_t into(uint64_t n) const { return (__umul64hi(n, magic) + n) >> shift; }
};

// A `StridedIndexer` turns a flat position into an offset for each of the first kOperands operands
// of a `Walk`. It covers axis `from` and the axes outside it, none of which may have an extent of
// 0.
template <int kOperands>
struct StridedIndexer {
  int rank;
  Divisor extents[kMaxRank];
  int64_t strides[kMaxRank][kOperands] = {};

  explicit StridedIndexer(const Walk& walk, int from = 0) : rank(std::max(walk.rank - from, 1)) {
    for (int axis = 0; axis < rank; ++axis) {
      extents[axis] = Divisor(walk.axes[from + axis].extent);
      std::copy_n(walk.axes[from + axis].strides.begin(), kOperands, strides[axis]);
    }
  }

  // Fills `offsets`, and returns the index along the innermost axis.
  __device__ uint64_t locate(uint64_t position, int64_t (&offsets)[kOperands]) const {
    uint64_t innermost = position;
    for (int i = 0; i < kOperands; ++i) offsets[i] = 0;
#pragma unroll 1
    for (int axis = 0; axis < rank - 1; ++axis) {
      const uint64_t outer = extents[axis].into(position);
      const int64_t index = position - outer * extents[axis].value;
      for (int i = 0; i < kOperands; ++i) offsets[i] += index * strides[axis][i];
      if (axis == 0) innermost = index;
      position = outer;
    }
    for (int i = 0; i < kOperands; ++i) offsets[i] += position * strides[rank - 1][i];
    return innermost;
  }
};

// Returns whether an operand can be accessed in aligned packs of `count` values along `axis`.
inline bool in_packs(const Walk& walk, int operand, const View& view, int count, int axis = 0) {
  for (int other = 0; other < walk.rank; ++other) {
    if (other != axis && walk.axes[other].strides[operand] % count) return false;
  }
  const uint64_t bytes = count * size_of(view.dtype);
  return walk.axes[axis].strides[operand] == 1 && alignment_of(view.data, bytes) == bytes;
}

// Changes a walk so that each step along axis 0 covers a pack of `count` values.
inline void step_by_packs(Walk& walk, int count) {
  walk.axes[0].extent /= count;
  for (int64_t& stride : walk.axes[0].strides) stride *= count;
}

template <class Task>
void launch(void (*kernel)(Task), const Task& task, uint64_t blocks, OpQueue& queue) {
  if (blocks > INT32_MAX)
    throw InvalidRequest(concat("the op needs ", blocks, " blocks; split it"));
  kernel<<<blocks, kThreads, 0, queue.stream()>>>(task);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace hotrows::dense::gpu
