// This header defines owned memory, memory that grows in place, and an allocator that lays several
// arrays out in one block.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "base/checkpoint.h"

namespace hotrows {

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Allocates ordinary host memory, which a GPU cannot read. Throws std::bad_alloc.
inline Memory heap_block(size_t bytes) {
  return Memory(new std::byte[bytes], std::default_delete<std::byte[]>());
}

// A `Placement` says where a table's rows are stored. The device can read them in either place.
enum class Placement : bool { kDevice, kHost };

// `DeviceMemory` holds the free and total bytes of a device or of the host.
struct DeviceMemory {
  size_t free, total;
};

// Tables leave this much memory free for running requests, so that a table that fits can also be
// trained.
inline constexpr size_t kHeadroom = size_t{128} << 20;

// A `VirtualRegion` is a reserved range of addresses, parts of which can be backed with memory.
class VirtualRegion {
 public:
  VirtualRegion(std::byte* start, size_t limit, size_t granularity, size_t largest_chunk)
      : start(start), limit(limit), granularity(granularity), largest_chunk(largest_chunk) {}
  VirtualRegion(const VirtualRegion&) = delete;
  virtual ~VirtualRegion() = default;

  virtual bool has_room(size_t bytes) const = 0;
  // Backs a range with memory, or returns false if there is none. Both arguments are multiples of
  // `granularity`, and `bytes` is at most `largest_chunk`.
  virtual bool map(size_t at, size_t bytes) = 0;
  virtual void unmap(size_t at, size_t bytes) = 0;

  std::byte* const start;
  const size_t limit, granularity, largest_chunk;
};

// Backs the first `bytes` of a region of host memory, in chunks of its largest size, and returns
// them. Returns null if there is no room. Several threads map the chunks, because Linux zeroes
// pages much more slowly than a GPU fills them.
Memory map_in_parallel(std::unique_ptr<VirtualRegion> region, size_t bytes);

// `GrowingMemory` is a buffer that grows without moving, by mapping chunks of a `VirtualRegion`.
class GrowingMemory {
 public:
  explicit GrowingMemory(std::unique_ptr<VirtualRegion> region) : region_(std::move(region)) {}
  ~GrowingMemory() { shrink(0); }

  std::byte* data() const { return region_->start; }
  // Both functions leave at least `bytes` mapped in total. If there is no room, `grow` changes
  // nothing and returns false.
  bool grow(size_t bytes, const Checkpoint& checkpoint);
  void shrink(size_t bytes);

 private:
  size_t mapped() const { return ends_.empty() ? 0 : ends_.back(); }

  const std::unique_ptr<VirtualRegion> region_;
  std::vector<size_t> ends_;  // The end offset of each mapped chunk.
};

// A `BumpAllocator` hands out consecutive arrays from one block. To learn how large the block must
// be, make the same calls first with no block and read `used()`.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* block = nullptr) : block_(block) {}

  template <class T>
  T* take(size_t count) {
    const size_t at = used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return block_ ? reinterpret_cast<T*>(block_ + at) : nullptr;
  }
  size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 128;  // The size of a GPU's cache line.
  std::byte* block_;
  size_t used_ = 0;
};

}  // namespace hotrows
