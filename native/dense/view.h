// This header defines how kernels see a dense array.
#pragma once

#include <array>
#include <span>

#include "base/numbers.h"

namespace hotrows::dense {

inline constexpr int kMaxRank = 16;
inline constexpr size_t kAlignment = 256;

using Axes = std::array<int64_t, kMaxRank>;

// A `View` describes a strided array, or a constant, and owns no memory.
struct View {
  std::byte* data = nullptr;  // Null for a constant.
  uint64_t constant = 0;      // The constant's bits, as one value of the dtype.
  DType dtype = DType::kFloat32;
  int rank = 0;
  Axes shape{}, strides{};  // Strides count values, and may be zero or negative.

  std::span<const int64_t> extents() const { return {shape.data(), static_cast<size_t>(rank)}; }
  int64_t size() const {
    int64_t product = 1;
    for (int64_t extent : extents()) product *= extent;
    return product;
  }
  size_t bytes() const { return size() * size_of(dtype); }
  // Returns whether the array is in row-major order with no gaps.
  bool compact() const {
    int64_t expected = 1;
    for (int axis = rank; axis-- > 0; expected *= shape[axis]) {
      if (shape[axis] != 1 && strides[axis] != expected) return false;
    }
    return true;
  }
};

}  // namespace hotrows::dense
