#include "table/growable_array.h"

#include <algorithm>

namespace hotrows {

std::byte* GrowableArray::stage(size_t bytes, size_t kept, const Checkpoint& checkpoint) {
  if (bytes <= bytes_) return data();
  if (current_.growing) {
    if (!current_.growing->grow(bytes, checkpoint)) return nullptr;
    staged_bytes_ = bytes;
    return data();
  }
  // Large host arrays are pinned in chunks even if they never grow, because the driver blocks other
  // calls while it pins memory.
  const bool in_place = bytes > kSmallBytes && (grows_ || placement_ == Placement::kHost);
  if (auto region = in_place ? backend_.reserve(placement_) : nullptr) {
    other_.growing = std::make_unique<GrowingMemory>(std::move(region));
    if (!other_.growing->grow(bytes, checkpoint)) other_ = {};
  } else {
    other_.block = backend_.allocate(bytes, placement_);
  }
  if (!other_.data()) return nullptr;
  backend_.copy(other_.data(), data(), std::min(kept, bytes_), placement_);
  staged_bytes_ = bytes;
  return other_.data();
}

void GrowableArray::commit() {
  if (staged_bytes_ <= bytes_) return;
  if (other_.data()) std::swap(current_, other_);
  bytes_ = staged_bytes_;
}

void GrowableArray::clean_up() {
  other_ = {};
  if (current_.growing) current_.growing->shrink(bytes_);
  staged_bytes_ = 0;
}

}  // namespace hotrows
