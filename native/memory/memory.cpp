#include "memory/memory.h"

#include <algorithm>
#include <atomic>
#include <thread>

namespace hotrows {
namespace {

// `MappedChunks` owns a region, and unmaps those of its chunks that were mapped.
class MappedChunks {
 public:
  MappedChunks(std::unique_ptr<VirtualRegion> region, size_t bytes)
      : region_(std::move(region)),
        bytes_(round_up(bytes, region_->granularity)),
        mapped_((bytes_ + region_->largest_chunk - 1) / region_->largest_chunk) {}
  ~MappedChunks() {
    for (size_t i = 0; i < mapped_.size(); ++i) {
      if (mapped_[i]) region_->unmap(i * region_->largest_chunk, size_of_chunk(i));
    }
  }

  // Maps all chunks and returns their start, or null if any chunk could not be mapped.
  std::byte* map() {
    constexpr size_t kMaxThreads = 8;
    if (bytes_ > region_->limit || !region_->has_room(bytes_)) return nullptr;
    std::atomic<size_t> next{0};
    const auto map_some = [&] {
      for (size_t i; (i = next++) < mapped_.size();) {
        if (!(mapped_[i] = region_->map(i * region_->largest_chunk, size_of_chunk(i)))) break;
      }
    };
    const size_t threads =
        std::min<size_t>({std::thread::hardware_concurrency() / 2, kMaxThreads, mapped_.size()});
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < threads) helpers.emplace_back(map_some);
    map_some();
    helpers.clear();
    return std::ranges::count(mapped_, 0) ? nullptr : region_->start;
  }

 private:
  size_t size_of_chunk(size_t i) const {
    return std::min(region_->largest_chunk, bytes_ - i * region_->largest_chunk);
  }

  const std::unique_ptr<VirtualRegion> region_;
  const size_t bytes_;
  std::vector<char> mapped_;
};

}  // namespace

Memory map_in_parallel(std::unique_ptr<VirtualRegion> region, size_t bytes) {
  auto chunks = std::make_shared<MappedChunks>(std::move(region), bytes);
  std::byte* data = chunks->map();
  // Only the deleter owns the chunks, and it lets go of them when it is called.
  return data ? Memory(data, [chunks](std::byte*) mutable { chunks.reset(); }) : nullptr;
}

bool GrowingMemory::grow(size_t bytes, const Checkpoint& checkpoint) {
  const size_t before = mapped(), largest = region_->largest_chunk;
  if (bytes <= before) return true;
  if (bytes > region_->limit || !region_->has_room(bytes - before)) return false;
  ends_.reserve(ends_.size() + (bytes - before) / largest + 2);
  while (mapped() < bytes) {
    checkpoint();
    const size_t chunk = round_up(std::min(bytes - mapped(), largest), region_->granularity);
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
