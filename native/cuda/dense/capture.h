// Captures one thread's dense ops as a CUDA graph.
#pragma once

#include <vector>

#include "cuda/runtime.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

class Queue;

// While it lives, this thread's launches go to a stream that nothing else uses. The queue's own
// could not be captured, since other threads use it, and wait for it to free memory.
class Capture {
 public:
  // The device must be current here, and in `finish`.
  Capture(const cuda::Device& device, Queue& queue, cudaStream_t stream);
  Capture(const Capture&) = delete;
  ~Capture();

  // This thread's capture of a queue, if there is one.
  static Capture* of(const Queue& queue);

  cudaStream_t stream() const { return stream_; }
  // A block that the graph owns, and that its later ops may use again once it is dropped.
  Memory lend(size_t bytes);
  // Keeps what a kernel may depend on, for as long as the graph.
  void keep(std::shared_ptr<void> plan) { kept_.plans.push_back(std::move(plan)); }
  std::unique_ptr<Graph> finish();

 private:
  class Captured;
  struct Block {
    Memory memory;
    size_t bytes;
    bool lent;
  };
  struct Kept {
    std::vector<Block> blocks;
    std::vector<std::shared_ptr<void>> plans;
  };

  const cuda::Device& device_;
  Queue& queue_;
  const cudaStream_t stream_;
  Kept kept_;
  bool open_ = false;
};

}  // namespace hotrows::dense::gpu
