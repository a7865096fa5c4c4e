// Captures one thread's dense ops as a CUDA graph.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/common/runtime.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

class OpQueue;

// The libraries' workspace in a queue's graphs. Those run one after another, so they share it.
class Workspace {
 public:
  struct Block {
    Memory memory;
    size_t bytes;
  };

  // Returns a block that is not among `busy`, or null if there is no room.
  std::shared_ptr<Block> find(size_t bytes, const std::vector<Block*>& busy, OpQueue& queue);
  size_t bytes();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Block>> blocks_;
};

// While it lives, this thread's launches go to a stream that nothing else uses. The queue's own
// could not be captured, since other threads use it, and wait for it to free memory.
class Capture {
 public:
  // The device must be current here, and in `finish`.
  Capture(const cuda::Device& device, OpQueue& queue, cudaStream_t stream, Workspace& workspace);
  Capture(const Capture&) = delete;
  ~Capture();

  // This thread's capture of a queue, if there is one.
  static Capture* of(const OpQueue& queue);

  cudaStream_t stream() const { return stream_; }
  // A block that the graph keeps, and that its later ops may use again once it is dropped.
  Memory lend(size_t bytes);
  // Keeps what a kernel may depend on, for as long as the graph.
  void keep(std::shared_ptr<void> plan) { kept_.push_back(std::move(plan)); }
  std::unique_ptr<Graph> finish();

 private:
  class Captured;
  using Kept = std::vector<std::shared_ptr<void>>;

  const cuda::Device& device_;
  OpQueue& queue_;
  const cudaStream_t stream_;
  Workspace& workspace_;
  std::vector<Workspace::Block*> lent_;
  Kept kept_;
  bool open_ = false;
};

}  // namespace hotrows::dense::gpu
