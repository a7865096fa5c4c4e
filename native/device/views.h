// This header defines the non-owning views of tables and ops that kernels receive.
#pragma once

#include <cstddef>

#include "base/int8.h"

namespace hotrows {

// An `OpKind` says what an op does to its table.
enum class OpKind : uint8_t { kLookup, kPool, kPut, kUpdate, kDelete };
inline constexpr const char* kOpNames[] = {"lookup", "pool", "put", "update", "delete"};

// A `PoolingMode` says how the rows of a bag are combined. The numbers match the proto's.
enum class PoolingMode : uint8_t { kSum, kMean, kMax };

// A `RowsView` points to a table's rows, which are stored contiguously by slot.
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
  // This works only for float dtypes, and not for int8.
  template <class T>
  HOTROWS_HOST_DEVICE T* row(int64_t slot) const {
    return static_cast<T*>(data) + slot * dim;
  }
};

// A `StateView` points to a table's optimizer state, which has `per_slot` floats for each slot.
struct StateView {
  float* data;  // Null until the table's first update, and always if the optimizer has no state.
  uint32_t per_slot;
  float initial;

  HOTROWS_HOST_DEVICE float* at(int64_t slot) const { return data + slot * per_slot; }
};

// `IdCounters` sums the outcomes of some of an op's ids.
struct IdCounters {
  // A GPU fills one `IdCounters` for each block of this many ids.
  static constexpr uint32_t kIds = 512;
  static size_t blocks_for(size_t ids) { return (ids + kIds - 1) / kIds; }

  uint32_t absent = 0, first_absent = UINT32_MAX;
  uint32_t hits = 0, misses = 0;  // Cache hits and misses.
  // A read counts the ids that it nominated for the cache. A write counts the distinct keys that it
  // adds.
  uint32_t new_entries = 0;

  void add(const IdCounters& other) {
    absent += other.absent;
    first_absent = first_absent < other.first_absent ? first_absent : other.first_absent;
    hits += other.hits;
    misses += other.misses;
    new_entries += other.new_entries;
  }
};

// A `Selection` lists the rows that an op names, and groups them into bags. A slot that is outside
// the table is skipped.
struct Selection {
  const int64_t* slots = nullptr;
  const uint32_t* offsets = nullptr;  // Null if every bag has `bag_size` ids.
  const float* weights = nullptr;
  // A kernel sets this flag if it meets a missing slot that may not be skipped. It is null if the
  // host has validated the slots.
  uint32_t* fault = nullptr;
  int64_t padding = -1;
  uint32_t count = 0;
  // In an op that does not pool, each id is a bag of its own.
  uint32_t bags = 0, bag_size = 1;
  PoolingMode mode = PoolingMode::kSum;
  bool has_padding = false;
  bool may_skip = false;  // False if every id contributes to the result, unless there is a fault.

  HOTROWS_HOST_DEVICE uint32_t begin(uint32_t bag) const {
    return offsets ? offsets[bag] : bag * bag_size;
  }
  HOTROWS_HOST_DEVICE bool counts(const RowsView& rows, int64_t slot) const {
    return rows.has(slot) && slot != padding;
  }
  HOTROWS_HOST_DEVICE bool is_padding(int64_t id) const { return has_padding && id == padding; }
  // Handles a slot for which `counts` is false: anything but padding sets the fault flag, if there
  // is one.
  HOTROWS_HOST_DEVICE void leave_out(int64_t slot) const {
    if (fault && !is_padding(slot)) *fault = 1;
  }
  // Returns the factor for an id's gradient, in a bag where `counted` ids are not skipped.
  HOTROWS_HOST_DEVICE float gradient_scale(uint32_t position, uint32_t counted) const {
    if (weights) return weights[position];
    return mode == PoolingMode::kMean ? 1.0f / static_cast<float>(counted) : 1.0f;
  }
};

// A `WriteEntry` is one id's contribution to a write: a pointer to its values or gradient, and the
// gradient's factor.
struct alignas(16) WriteEntry {
  const void* values;
  float scale;
  DType dtype;
  uint8_t padding[3] = {};  // Kernels copy an entry as a whole, so every byte is initialised.
};

}  // namespace hotrows
