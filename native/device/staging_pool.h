// A cache of host memory for jobs.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "device/backend.h"

namespace hotrows {

// Pinning memory takes far longer than a request, so blocks are kept and used again.
class StagingPool {
 public:
  explicit StagingPool(Backend& backend) : backend_(backend) {}
  // Returns a block that comes back when it is dropped, or throws OutOfMemory.
  Memory take(size_t bytes);

 private:
  void give_back(int size_class, Memory block);

  Backend& backend_;
  std::mutex mutex_;
  std::array<std::vector<Memory>, 64> idle_;  // By the logarithm of their size.
  size_t idle_bytes_ = 0;
};

}  // namespace hotrows
