// What kernels see: plain pointers that own nothing.
#pragma once

#include <cstddef>

#include "base/int8.h"

namespace hotrows {

enum class OpKind : uint8_t { kLookup, kPool, kPut, kUpdate, kDelete };
inline constexpr const char* kOpNames[] = {"lookup", "pool", "put", "update", "delete"};

// The values are the proto's.
enum class PoolingMode : uint8_t { kSum, kMean, kMax };

struct RowsView {
  void* data;
  uint64_t slots;
  uint32_t dim;
  DType dtype;

  HOTROWS_HOST_DEVICE bool has(int64_t slot) const { return static_cast<uint64_t>(slot) < slots; }
  HOTROWS_HOST_DEVICE size_t row_bytes() const {
    return dtype == DType::kInt8 ? sizeof(Int8Scale) + padded_codes(dim) : dim * size_of(dtype);
  }
  HOTROWS_HOST_DEVICE std::byte* at(int64_t slot) const {
    return static_cast<std::byte*>(data) + slot * row_bytes();
  }
  // For rows of floats.
  template <class T>
  HOTROWS_HOST_DEVICE T* row(int64_t slot) const {
    return static_cast<T*>(data) + slot * dim;
  }
};

struct StateView {
  float* data;  // Null until the table's first update, and if its optimizer keeps nothing.
  uint32_t per_slot;
  float initial;

  HOTROWS_HOST_DEVICE float* at(int64_t slot) const { return data + slot * per_slot; }
};

// What a kernel found out about some of an op's ids.
struct IdCounters {
  static constexpr uint32_t kIds = 512;  // That a GPU puts in one.

  uint32_t absent = 0, first_absent = UINT32_MAX;
  uint32_t hits = 0, misses = 0;  // Of the cache.
  // In a read, ids that should be cached. In a write, distinct keys that it adds.
  uint32_t new_entries = 0;

  void add(const IdCounters& other) {
    absent += other.absent;
    first_absent = first_absent < other.first_absent ? first_absent : other.first_absent;
    hits += other.hits;
    misses += other.misses;
    new_entries += other.new_entries;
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
  PoolingMode mode = PoolingMode::kSum;
  bool has_padding = false;
  bool may_skip = false;  // False if, faults aside, every id counts.

  HOTROWS_HOST_DEVICE uint32_t begin(uint32_t bag) const {
    return offsets ? offsets[bag] : bag * bag_size;
  }
  HOTROWS_HOST_DEVICE bool counts(const RowsView& rows, int64_t slot) const {
    return rows.has(slot) && slot != padding;
  }
  HOTROWS_HOST_DEVICE bool is_padding(int64_t id) const { return has_padding && id == padding; }
  // For a slot that does not count.
  HOTROWS_HOST_DEVICE void leave_out(int64_t slot) const {
    if (fault && !is_padding(slot)) *fault = 1;
  }
  // What an id's gradient is multiplied by, in a bag where `counted` ids count.
  HOTROWS_HOST_DEVICE float gradient_scale(uint32_t position, uint32_t counted) const {
    if (weights) return weights[position];
    return mode == PoolingMode::kMean ? 1.0f / static_cast<float>(counted) : 1.0f;
  }
};

// One id of a write, with the values that it brings to its row.
struct alignas(16) WriteEntry {
  const void* values;
  float scale;
  DType dtype;
  uint8_t padding[3] = {};  // Kernels move an entry whole, so all of it is set.
};

}  // namespace hotrows
