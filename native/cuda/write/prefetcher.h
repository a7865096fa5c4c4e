// This header declares the early copying of queued writes' values to the GPU.
#pragma once

#include <atomic>

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// A `Prefetcher` copies the staged values of small writes on a stream of its own, while earlier
// writes run. Otherwise the copies would take most of the time of a batch of writes.
class Prefetcher {
 public:
  explicit Prefetcher(const Device& device);
  ~Prefetcher();

  // Starts to copy the job's staged values, and points its ops to the copies. It leaves alone the
  // values for which it has no room. Any thread may call it.
  void start(Job& job);
  // Makes `stream` wait for all the copies that have started, if any of the jobs has one.
  void wait_on(cudaStream_t stream, std::span<Job* const> jobs);

 private:
  Memory allocate(size_t bytes);

  const Device& device_;
  OwnedStream stream_;
  OwnedEvent copied_;
  std::atomic<size_t> held_bytes_{0};
};

}  // namespace hotrows::cuda
