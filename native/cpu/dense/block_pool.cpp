#include "cpu/dense/block_pool.h"

#include <bit>
#include <cstdlib>

#include "base/errors.h"
#include "base/format.h"
#include "dense/view.h"
#include "memory/host_memory.h"

namespace hotrows::dense::cpu {
namespace {

constexpr size_t kMaxIdleBytes = size_t{256} << 20;
constexpr size_t kPagesFrom = size_t{2} << 20;

// Rounds a size up to one of eight classes for each power of two, so that a block suits many arrays
// and wastes little.
size_t size_class(size_t bytes) {
  const size_t step = std::max(std::bit_floor(bytes) / 8, kAlignment);
  return (std::max<size_t>(bytes, 1) + step - 1) / step * step;
}

Memory fresh(size_t bytes) {
  if (bytes >= kPagesFrom) return allocate_pages(bytes);
  return Memory(static_cast<std::byte*>(std::aligned_alloc(kAlignment, bytes)), std::free);
}

}  // namespace

Memory BlockPool::take(size_t bytes) {
  const size_t size = size_class(bytes);
  Memory block;
  if (std::lock_guard lock(mutex_); auto kept = idle_.extract(size)) {
    block = std::move(kept.mapped());
    idle_bytes_ -= size;
  }
  if (!block && !(block = fresh(size))) {
    throw OutOfMemory(concat("the host has no room for an array of ", format_bytes(bytes),
                             "; use a smaller batch, or free other arrays"));
  }
  std::byte* data = block.release();
  return Memory(data, [this, size, free = block.get_deleter()](std::byte* p) {
    give_back(size, Memory(p, free));
  });
}

void BlockPool::give_back(size_t bytes, Memory block) {
  if (bytes > kMaxIdleBytes) return;
  std::multimap<size_t, Memory> stale;  // These are freed after the lock is released.
  std::lock_guard lock(mutex_);
  if (idle_bytes_ + bytes > kMaxIdleBytes) {
    stale.swap(idle_);
    idle_bytes_ = 0;
  }
  idle_.emplace(bytes, std::move(block));
  idle_bytes_ += bytes;
}

}  // namespace hotrows::dense::cpu
