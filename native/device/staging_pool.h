// This header defines the pool of staging memory, which holds the inputs and outputs of jobs.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "device/backend.h"

namespace hotrows {

// A `StagingPool` keeps freed blocks of staging memory for reuse, because pinning memory takes far
// longer than a request.
class StagingPool {
 public:
  explicit StagingPool(Backend& backend) : backend_(backend) {}
  // Returns a block that goes back to the pool when it is destroyed. Throws OutOfMemory.
  Memory take(size_t bytes);
  // Does the same without allocating, and returns null if no idle block fits.
  Memory take_idle(size_t bytes);
  // Returns the size of all blocks, whether they are idle or in use.
  size_t bytes() const { return bytes_; }
  // Returns whether the blocks are pinned, which they are if the device is a GPU.
  bool pinned() const { return !backend_.shares_host_memory(); }

 private:
  Memory lend(int size_class, Memory block);
  void give_back(int size_class, Memory block);

  Backend& backend_;
  std::mutex mutex_;
  std::array<std::vector<Memory>, 64> idle_;  // Indexed by log2 of the block size.
  size_t idle_bytes_ = 0;
  std::atomic<size_t> bytes_{0};
};

}  // namespace hotrows
