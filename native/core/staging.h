// Host memory for jobs: how much of it they may hold at once, and a cache of it.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "core/backend.h"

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

// The bound on the queue. A job holds a place from before it allocates until it is destroyed.
class Admission {
 public:
  struct Leave {
    size_t bytes;
    void operator()(Admission* admission) const;
  };
  using Place = std::unique_ptr<Admission, Leave>;

  Admission(size_t max_jobs, size_t max_bytes) : max_jobs_(max_jobs), max_bytes_(max_bytes) {}
  // Throws Overloaded.
  Place enter(size_t bytes);

 private:
  const size_t max_jobs_, max_bytes_;
  std::mutex mutex_;
  size_t jobs_ = 0, bytes_ = 0;
};

}  // namespace hotrows
