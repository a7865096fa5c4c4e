// This header defines the pool of scratch memory, which is the GPU memory that a batch needs while
// it runs.
#pragma once

#include <map>
#include <mutex>

#include "cuda/common/runtime.h"
#include "memory/budget.h"

namespace hotrows::cuda {

// A `ScratchPool` allocates and frees GPU memory in stream order, so neither operation waits for
// the device. The pool's device must be current in every call.
class ScratchPool {
 public:
  ScratchPool(int ordinal, MemoryBudget& budget);
  ~ScratchPool();

  // Trims every pool that the process has on a GPU, including the pools of dense arrays.
  static void trim_all(int ordinal);
  // Sets the size above which the pool returns free memory to the driver.
  void keep_up_to(uint64_t bytes);
  size_t held() const;

  // Returns null if there is no room.
  Memory take(size_t bytes, cudaStream_t stream);
  // Every stream that allocates from the pool must be registered, so that `trim` can wait for it.
  // If the stream's owner caches blocks, `release_blocks` must free them.
  void add_stream(cudaStream_t stream, std::function<void()> release_blocks = {});
  void remove_stream(cudaStream_t stream);
  // Waits for the running batches, and returns the cached memory to the driver.
  void trim();
  // Updates the budget to what the pool holds, because the driver also shrinks the pool by itself.
  void sync_budget();

 private:
  Memory allocate(size_t bytes, cudaStream_t stream);
  void sync_budget_locked();

  const int ordinal_;
  MemoryBudget& budget_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  std::mutex mutex_;
  size_t charged_ = 0;
  std::mutex streams_mutex_;
  std::map<cudaStream_t, std::function<void()>> streams_;
};

}  // namespace hotrows::cuda
