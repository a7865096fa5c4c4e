// This header defines the stream on which dense ops run, and the allocator for their arrays.
#pragma once

#include <array>
#include <mutex>

#include "cuda/common/runtime.h"
#include "cuda/dense/common/capture.h"

namespace hotrows::dense::gpu {

using cuda::check;

// An `OpQueue` owns a device's stream for dense ops, and allocates memory in that stream's order.
// The device must be current in every call, but need not be when memory is released.
class OpQueue {
 public:
  OpQueue(const cuda::Device& device, MemoryBudget& budget, bool beside_tables);
  ~OpQueue();

  cudaStream_t own_stream() const { return stream_.get(); }
  // Returns the stream for this thread's ops, which is the capture's stream during a capture.
  cudaStream_t stream() const {
    const Capture* capture = Capture::of(*this);
    return capture ? capture->stream() : own_stream();
  }
  int multiprocessors() const { return device_.properties().multiProcessorCount; }

  // Returns null if there is no room. During a capture, the memory comes from the `Workspace`.
  Memory try_allocate(size_t bytes);
  Memory allocate(size_t bytes);
  // Works like `try_allocate`, but always allocates from the pool, even during a capture.
  Memory take(size_t bytes);
  // Returns the cached blocks to the pool.
  void release_blocks();
  // Call this after each op. It waits if the GPU is far behind, because once CUDA's queue is full a
  // launch blocks inside the driver, where it could delay the launches of lookups.
  void throttle();
  void synchronize() const;
  // Call this after a library has failed. It throws if the device has failed too, and otherwise
  // clears the error.
  void check_alive() const;

 private:
  // A `Block` is an allocation from the pool, with its size.
  struct Block {
    std::byte* data;
    size_t bytes;
  };

  std::byte* from_pool(size_t bytes);
  void give_back(Block block);

  const cuda::Device& device_;
  MemoryBudget& budget_;
  const bool beside_tables_;
  cuda::OwnedStream stream_;
  std::array<cuda::OwnedEvent, 4> events_;
  uint64_t ops_ = 0;
  // `recent_` caches the most recently released blocks, oldest first. A loop asks for the same
  // sizes again, and getting them from the driver would take a fifth of a small op's time.
  std::mutex recent_mutex_;
  std::vector<Block> recent_;
};

cuda::OwnedEvent make_event(unsigned flags = cudaEventDisableTiming);

}  // namespace hotrows::dense::gpu
