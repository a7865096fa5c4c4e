// The stream that a device's dense ops run on, and its memory.
#pragma once

#include <array>
#include <mutex>

#include "cuda/common/runtime.h"
#include "cuda/dense/common/capture.h"

namespace hotrows::dense::gpu {

using cuda::check;

// The device must be current in every call, though not when memory is dropped.
class OpQueue {
 public:
  OpQueue(const cuda::Device& device, MemoryBudget& budget, bool beside_tables);
  ~OpQueue();

  cudaStream_t own_stream() const { return stream_.get(); }
  // Where this thread's ops go.
  cudaStream_t stream() const {
    const Capture* capture = Capture::of(*this);
    return capture ? capture->stream() : own_stream();
  }
  int multiprocessors() const { return device_.properties().multiProcessorCount; }

  // Null if there is no room.
  Memory try_allocate(size_t bytes);
  Memory allocate(size_t bytes);
  // As `try_allocate`, but never from a capture.
  Memory take(size_t bytes);
  // Gives the blocks that it keeps back to the pool.
  void release_blocks();
  // Call after each op. Waits if the GPU is far behind: in a full queue a launch blocks inside the
  // driver, where it could hold up those of lookups.
  void throttle();
  void synchronize() const;
  // After a library has failed. Throws if the device has too, and otherwise forgets the error.
  void check_alive() const;

 private:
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
  // The blocks dropped last, the oldest first. A loop wants the same sizes again, and the driver
  // would take a fifth of a small op's time to hand them out.
  std::mutex recent_mutex_;
  std::vector<Block> recent_;
};

cuda::OwnedEvent make_event(unsigned flags = cudaEventDisableTiming);

}  // namespace hotrows::dense::gpu
