// What kernels see: plain pointers that own nothing.
#pragma once

#include <cstddef>

#include "core/numbers.h"

namespace hotrows {

// The values are the proto's.
enum class Mode : uint8_t { kSum, kMean, kMax };

struct RowsView {
  void* data;
  uint64_t slots;
  uint32_t dim;
  DType dtype;

  HOTROWS_SHARED bool has(int64_t slot) const { return static_cast<uint64_t>(slot) < slots; }
  HOTROWS_SHARED size_t row_bytes() const { return size_t{dim} * size_of(dtype); }
  template <class T>
  HOTROWS_SHARED T* row(int64_t slot) const {
    return static_cast<T*>(data) + slot * dim;
  }
};

// The rows that an op names, and how they form bags. A slot that the table lacks is left out.
struct Selection {
  const int64_t* slots = nullptr;
  const uint32_t* offsets = nullptr;  // Null if every bag has `bag_size` ids.
  const float* weights = nullptr;
  // Where a kernel reports a slot that may not be left out. Null if the host has checked them.
  uint32_t* fault = nullptr;
  int64_t padding = -1;
  uint32_t count = 0;
  // Without bags, each id is a bag of its own.
  uint32_t bags = 0, bag_size = 1;
  Mode mode = Mode::kSum;
  bool has_padding = false;
  bool may_skip = false;  // False if, faults aside, every id counts.

  HOTROWS_SHARED uint32_t begin(uint32_t bag) const {
    return offsets ? offsets[bag] : bag * bag_size;
  }
  HOTROWS_SHARED bool counts(const RowsView& rows, int64_t slot) const {
    return rows.has(slot) && slot != padding;
  }
  // For a slot that does not count.
  HOTROWS_SHARED void leave_out(int64_t slot) const {
    if (fault && !(has_padding && slot == padding)) *fault = 1;
  }
  // What an id's gradient is multiplied by, in a bag where `counted` ids count.
  HOTROWS_SHARED float gradient_scale(uint32_t position, uint32_t counted) const {
    if (weights) return weights[position];
    return mode == Mode::kMean ? 1.0f / static_cast<float>(counted) : 1.0f;
  }
};

// One id of a write, with the values that it brings to its row.
struct alignas(16) Entry {
  const void* values;
  float scale;
  DType dtype;
  uint8_t padding[3] = {};  // Kernels move an entry whole, so all of it is set.
};

}  // namespace hotrows
