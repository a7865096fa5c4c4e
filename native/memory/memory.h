// Owned memory, and how to lay several arrays out in one block of it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace hotrows {

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Where a table's rows are. The device reads them in either place.
enum class Placement : bool { kDevice, kHost };

struct DeviceMemory {
  size_t free, total;
};

// Tables leave this much free, for requests to run in, so that one that fits can also be trained.
inline constexpr size_t kHeadroom = size_t{128} << 20;

// Addresses that are reserved, and have memory behind them only where it is mapped.
class VirtualRegion {
 public:
  VirtualRegion(std::byte* start, size_t limit, size_t granularity)
      : start(start), limit(limit), granularity(granularity) {}
  VirtualRegion(const VirtualRegion&) = delete;
  virtual ~VirtualRegion() = default;

  virtual bool has_room(size_t bytes) const = 0;
  // False if there is no memory. Both arguments are multiples of the grain.
  virtual bool map(size_t at, size_t bytes) = 0;
  virtual void unmap(size_t at, size_t bytes) = 0;

  std::byte* const start;
  const size_t limit, granularity;
};

// Memory that grows without moving.
class GrowingMemory {
 public:
  explicit GrowingMemory(std::unique_ptr<VirtualRegion> region) : region_(std::move(region)) {}
  ~GrowingMemory() { shrink(0); }

  std::byte* data() const { return region_->start; }
  // Both are to at least `bytes` in all. False, with nothing changed, if there is no room.
  bool grow(size_t bytes);
  void shrink(size_t bytes);

 private:
  size_t mapped() const { return ends_.empty() ? 0 : ends_.back(); }

  const std::unique_ptr<VirtualRegion> region_;
  std::vector<size_t> ends_;  // Of the pieces that are mapped.
};

// Hands out consecutive pieces of a block. Run once with no block to learn the size it needs.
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
  static constexpr size_t kAlignment = 128;  // A GPU's cache line.
  std::byte* block_;
  size_t used_ = 0;
};

}  // namespace hotrows
