// The cap that an operator puts on a device's memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "memory/memory.h"

namespace hotrows {

// Memory is charged before it is allocated, so threads cannot pass the cap together.
class MemoryBudget {
 public:
  // `taken` is all that the process holds already, charged or not.
  void set_limit(size_t limit, size_t taken) {
    held_ = std::max<size_t>(held_, taken);
    limit_ = limit;
  }
  bool limited() const { return limit_ != SIZE_MAX; }

  // False, with nothing charged, unless `spare` would be left afterwards.
  bool charge(size_t bytes, size_t spare);
  void refund(size_t bytes) { held_ -= bytes; }
  // For memory that has been taken already.
  void record(size_t bytes) { held_ += bytes; }
  // What there is of a device's memory within the cap.
  DeviceMemory within(DeviceMemory memory) const;

 private:
  std::atomic<size_t> limit_{SIZE_MAX}, held_{0};
};

}  // namespace hotrows
