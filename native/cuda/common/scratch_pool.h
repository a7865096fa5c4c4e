// Memory for one batch, allocated and freed in stream order, so neither waits for the device.
#pragma once

#include <map>
#include <mutex>

#include "cuda/common/runtime.h"
#include "memory/budget.h"

namespace hotrows::cuda {

// Its device must be current in every call.
class ScratchPool {
 public:
  ScratchPool(int ordinal, MemoryBudget& budget);
  ~ScratchPool();

  // Trims every pool that the process has on a GPU, those of dense arrays too.
  static void trim_all(int ordinal);
  // Past this size, a pool gives what is free back to the driver.
  void keep_up_to(uint64_t bytes);
  size_t held() const;

  // Null if there is no room.
  Memory take(size_t bytes, cudaStream_t stream);
  // A stream that takes scratch is known for as long as it lives. If it keeps blocks for
  // later, `release_blocks` frees them.
  void add_stream(cudaStream_t stream, std::function<void()> release_blocks = {});
  void remove_stream(cudaStream_t stream);
  // Gives what is cached back to the driver. Waits for the batches that are running.
  void trim();
  // Charges the budget for what the pool holds now. It shrinks by itself, too.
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
