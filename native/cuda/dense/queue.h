// The stream that a device's dense ops run on, and its memory.
#pragma once

#include <array>

#include "cuda/runtime.h"

namespace hotrows::dense::gpu {

using cuda::check;

// The device must be current in every call.
class Queue {
 public:
  Queue(const cuda::Device& device, Budget& budget, bool beside_tables);
  ~Queue();

  cudaStream_t stream() const { return stream_.get(); }
  int multiprocessors() const { return device_.properties().multiProcessorCount; }

  // Null if there is no room.
  Memory try_allocate(size_t bytes);
  Memory allocate(size_t bytes);
  // Call after each op. Waits if the GPU is far behind: in a full queue a launch blocks inside the
  // driver, where it could hold up those of lookups.
  void pace();
  void synchronize() const;
  // After a library has failed. Throws if the device has too, and otherwise forgets the error.
  void check_alive() const;

 private:
  const cuda::Device& device_;
  Budget& budget_;
  const bool beside_tables_;
  cuda::OwnedStream stream_;
  std::array<cuda::OwnedEvent, 4> marks_;
  uint64_t ops_ = 0;
};

cuda::OwnedEvent make_event(unsigned flags = cudaEventDisableTiming);

}  // namespace hotrows::dense::gpu
