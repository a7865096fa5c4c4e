#include "memory/budget.h"

namespace hotrows {

bool MemoryBudget::charge(size_t bytes, size_t spare) {
  const size_t limit = limit_;
  size_t held = held_;
  do {
    const size_t left = limit - std::min(held, limit);
    if (bytes > left || spare > left - bytes) return false;
  } while (!held_.compare_exchange_weak(held, held + bytes));
  return true;
}

DeviceMemory MemoryBudget::within(DeviceMemory memory) const {
  const size_t limit = limit_;
  return {std::min(memory.free, limit - std::min<size_t>(held_, limit)),
          std::min(memory.total, limit)};
}

}  // namespace hotrows
