// This header defines how one thread's dense ops are captured as a CUDA graph.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/common/runtime.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

class OpQueue;

// A `Workspace` holds the scratch memory that captured ops use, such as that of cuBLASLt and cuDNN.
// The graphs of one queue run one after another, so they share it.
class Workspace {
 public:
  // A `Block` is one allocation, which lives as long as any graph uses it.
  struct Block {
    Memory memory;
    size_t bytes;
  };

  // Returns a block of at least `bytes` that is not in `busy`, or null if there is no room.
  std::shared_ptr<Block> find(size_t bytes, const std::vector<Block*>& busy, OpQueue& queue);
  size_t bytes();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Block>> blocks_;
};

// While a `Capture` exists, this thread's ops are recorded on a separate stream. The queue's own
// stream cannot be captured, because other threads use it and wait for it when they free memory.
class Capture {
 public:
  // The device must be current here, and in `finish`.
  Capture(const cuda::Device& device, OpQueue& queue, cudaStream_t stream, Workspace& workspace);
  Capture(const Capture&) = delete;
  ~Capture();

  // Returns this thread's active capture of `queue`, or null.
  static Capture* of(const OpQueue& queue);

  cudaStream_t stream() const { return stream_; }
  // Returns a block that lives as long as the graph. Once the caller releases it, later ops of the
  // graph may reuse it.
  Memory lend(size_t bytes);
  // Keeps an object that a captured kernel depends on alive as long as the graph.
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
