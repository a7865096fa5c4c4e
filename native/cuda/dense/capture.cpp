#include "cuda/dense/capture.h"

#include <utility>

#include "cuda/dense/queue.h"

namespace hotrows::dense::gpu {
namespace {

using OwnedGraph = cuda::Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedExecutable = cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

thread_local Capture* this_threads_capture = nullptr;

}  // namespace

class Capture::Captured final : public Graph {
 public:
  Captured(const cuda::Device& device, Queue& queue, OwnedExecutable executable, Kept kept)
      : device_(device),
        queue_(queue),
        executable_(std::move(executable)),
        kept_(std::move(kept)) {}
  ~Captured() override {
    const cuda::Device::Scope scope(device_);
    executable_.reset();
    kept_ = {};
  }

  void run() override {
    const cuda::Device::Scope scope(device_);
    check(cudaGraphLaunch(executable_.get(), queue_.own_stream()), "launching a model");
    queue_.synchronize();
  }
  size_t bytes() const override {
    size_t sum = 0;
    for (const Block& block : kept_.blocks) sum += block.bytes;
    return sum;
  }

 private:
  const cuda::Device& device_;
  Queue& queue_;
  OwnedExecutable executable_;
  Kept kept_;
};

Capture::Capture(const cuda::Device& device, Queue& queue, cudaStream_t stream)
    : device_(device), queue_(queue), stream_(stream) {
  // Any other mode would make other threads' allocations fail meanwhile.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a model");
  open_ = true;
  this_threads_capture = this;
}

Capture::~Capture() {
  this_threads_capture = nullptr;
  if (!open_) return;
  cudaGraph_t abandoned = nullptr;
  if (cudaStreamEndCapture(stream(), &abandoned) == cudaSuccess) cudaGraphDestroy(abandoned);
  cudaGetLastError();
}

Capture* Capture::of(const Queue& queue) {
  Capture* const capture = this_threads_capture;
  return capture && &capture->queue_ == &queue ? capture : nullptr;
}

Memory Capture::lend(size_t bytes) {
  std::vector<Block>& blocks = kept_.blocks;
  size_t at = 0;
  while (at < blocks.size() && (blocks[at].lent || blocks[at].bytes < bytes)) ++at;
  if (at == blocks.size()) {
    Memory memory = queue_.take(bytes);
    if (!memory) return nullptr;
    blocks.push_back({std::move(memory), bytes, false});
  }
  blocks[at].lent = true;
  return Memory(blocks[at].memory.get(), [this, at](std::byte*) { kept_.blocks[at].lent = false; });
}

std::unique_ptr<Graph> Capture::finish() {
  open_ = false;
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream(), &captured), "capturing a model");
  const OwnedGraph graph(captured);
  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiate(&made, captured, 0), "making a model's graph");
  return std::make_unique<Captured>(device_, queue_, OwnedExecutable(made), std::move(kept_));
}

}  // namespace hotrows::dense::gpu
