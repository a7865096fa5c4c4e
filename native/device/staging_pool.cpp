#include "device/staging_pool.h"

#include <algorithm>
#include <bit>

namespace hotrows {
namespace {

constexpr size_t kSmallestBlock = 4096;
// This keeps a block for a message of the default limit, 256 MiB, beside the smaller blocks.
// Pinning and unpinning such a block for each request would delay the others.
constexpr size_t kMaxIdleBytes = size_t{320} << 20;

int size_class_of(size_t bytes) { return std::bit_width(std::max(bytes, kSmallestBlock) - 1); }

}  // namespace

Memory StagingPool::take(size_t bytes) {
  if (Memory idle = take_idle(bytes)) return idle;
  const int size_class = size_class_of(bytes);
  const size_t size = size_t{1} << size_class;
  Memory block = backend_.require_staging(size, "this request", "send fewer ids at a time");
  bytes_ += size;
  return lend(size_class, std::move(block));
}

Memory StagingPool::take_idle(size_t bytes) {
  const int size_class = size_class_of(bytes);
  std::unique_lock lock(mutex_);
  if (idle_[size_class].empty()) return nullptr;
  Memory block = std::move(idle_[size_class].back());
  idle_[size_class].pop_back();
  idle_bytes_ -= size_t{1} << size_class;
  lock.unlock();
  return lend(size_class, std::move(block));
}

Memory StagingPool::lend(int size_class, Memory block) {
  std::byte* data = block.release();
  return Memory(data, [this, size_class, free = block.get_deleter()](std::byte* returned) {
    give_back(size_class, Memory(returned, free));
  });
}

void StagingPool::give_back(int size_class, Memory block) {
  std::vector<Memory> evicted;  // These are freed after the lock is released.
  std::lock_guard lock(mutex_);
  idle_[size_class].push_back(std::move(block));
  idle_bytes_ += size_t{1} << size_class;
  // The largest blocks are evicted first, so that one huge request cannot empty the cache for small
  // ones.
  for (int c = idle_.size() - 1; idle_bytes_ > kMaxIdleBytes;) {
    if (idle_[c].empty()) {
      --c;
      continue;
    }
    evicted.push_back(std::move(idle_[c].back()));
    idle_[c].pop_back();
    idle_bytes_ -= size_t{1} << c;
    bytes_ -= size_t{1} << c;
  }
}

}  // namespace hotrows
