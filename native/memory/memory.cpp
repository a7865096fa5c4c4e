#include "memory/memory.h"

#include <algorithm>

namespace hotrows {
namespace {

// Chunks are limited in size, because the driver blocks other threads' kernel launches while it
// maps one.
constexpr size_t kLargestChunk = size_t{64} << 20;

}  // namespace

bool GrowingMemory::grow(size_t bytes) {
  const size_t before = mapped(), granularity = region_->granularity;
  if (bytes <= before) return true;
  if (bytes > region_->limit || !region_->has_room(bytes - before)) return false;
  ends_.reserve(ends_.size() + (bytes - before) / kLargestChunk + 2);
  while (mapped() < bytes) {
    const size_t chunk =
        (std::min(bytes - mapped(), kLargestChunk) + granularity - 1) / granularity * granularity;
    if (!region_->map(mapped(), chunk)) {
      shrink(before);
      return false;
    }
    ends_.push_back(mapped() + chunk);
  }
  return true;
}

void GrowingMemory::shrink(size_t bytes) {
  while (!ends_.empty()) {
    const size_t start = ends_.size() > 1 ? ends_[ends_.size() - 2] : 0;
    if (start < bytes) return;
    region_->unmap(start, ends_.back() - start);
    ends_.pop_back();
  }
}

}  // namespace hotrows
