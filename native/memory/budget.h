// This header defines the accounting behind `--memory`, the operator's limit on a device's memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "memory/memory.h"

namespace hotrows {

// A `MemoryBudget` tracks the device memory in use against a limit. Callers charge memory before
// they allocate it, so concurrent threads cannot exceed the limit together.
class MemoryBudget {
 public:
  // `taken` is all the memory that the process already holds, whether or not it was charged.
  void set_limit(size_t limit, size_t taken) {
    held_ = std::max<size_t>(held_, taken);
    limit_ = limit;
  }
  bool limited() const { return limit_ != SIZE_MAX; }

  // Charges `bytes` if at least `spare` bytes would be left. Otherwise it returns false.
  bool charge(size_t bytes, size_t spare);
  void refund(size_t bytes) { held_ -= bytes; }
  // Charges memory that is already allocated, even if that exceeds the limit.
  void record(size_t bytes) { held_ += bytes; }
  // Returns a device's free and total memory, reduced to what the limit allows.
  DeviceMemory within(DeviceMemory memory) const;

 private:
  std::atomic<size_t> limit_{SIZE_MAX}, held_{0};
};

}  // namespace hotrows
