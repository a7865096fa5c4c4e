#include "core/key_texts.h"

#include "core/pages.h"

namespace hotrows {

const std::pmr::string* KeyTexts::find(int64_t key) const {
  const auto found = texts_.find(key);
  return found == texts_.end() ? nullptr : &found->second;
}

void* KeyTexts::HostMemory::do_allocate(size_t size, size_t alignment) {
  constexpr size_t kBetweenChecks = size_t{1} << 20;  // A check reads several files.
  if ((unchecked += size) >= kBetweenChecks) {
    if (!host_has_room(size)) throw std::bad_alloc();
    unchecked = 0;
  }
  void* block = std::pmr::new_delete_resource()->allocate(size, alignment);
  bytes += size;
  return block;
}

void KeyTexts::HostMemory::do_deallocate(void* block, size_t size, size_t alignment) {
  std::pmr::new_delete_resource()->deallocate(block, size, alignment);
  bytes -= size;
}

}  // namespace hotrows
