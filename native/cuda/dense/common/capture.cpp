#include "cuda/dense/common/capture.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/dense/common/queue.h"

namespace hotrows::dense::gpu {
namespace {

using OwnedGraph = cuda::Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedExecutable = cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

thread_local Capture* this_threads_capture = nullptr;

}  // namespace

auto Workspace::find(size_t bytes, const std::vector<Block*>& busy, OpQueue& queue)
    -> std::shared_ptr<Block> {
  std::lock_guard lock(mutex_);
  std::erase_if(blocks_, [](const auto& block) { return block.expired(); });
  for (const auto& each : blocks_) {
    const auto block = each.lock();
    if (block && block->bytes >= bytes && !std::ranges::count(busy, block.get())) return block;
  }
  // Try a power of two first, or slowly growing sizes would each get their own block.
  for (const size_t size : {std::bit_ceil(bytes), bytes}) {
    if (Memory memory = queue.take(size)) {
      const auto block = std::make_shared<Block>(Block{std::move(memory), size});
      blocks_.push_back(block);
      return block;
    }
  }
  return nullptr;
}

size_t Workspace::bytes() {
  std::lock_guard lock(mutex_);
  size_t sum = 0;
  for (const auto& each : blocks_) {
    if (const auto block = each.lock()) sum += block->bytes;
  }
  return sum;
}

// `Captured` is the `Graph` that a capture produces.
class Capture::Captured final : public Graph {
 public:
  Captured(const cuda::Device& device, OpQueue& queue, OwnedExecutable executable, Kept kept)
      : device_(device),
        queue_(queue),
        executable_(std::move(executable)),
        kept_(std::move(kept)) {}
  ~Captured() override {
    const cuda::Device::Scope scope(device_);
    executable_.reset();
    kept_ = {};
  }

  void launch() override {
    const cuda::Device::Scope scope(device_);
    check(cudaGraphLaunch(executable_.get(), queue_.own_stream()), "launching a model");
  }

 private:
  const cuda::Device& device_;
  OpQueue& queue_;
  OwnedExecutable executable_;
  Kept kept_;
};

Capture::Capture(const cuda::Device& device, OpQueue& queue, cudaStream_t stream,
                 Workspace& workspace)
    : device_(device), queue_(queue), stream_(stream), workspace_(workspace) {
  // In any other mode, other threads' allocations would fail during the capture.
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

Capture* Capture::of(const OpQueue& queue) {
  Capture* const capture = this_threads_capture;
  return capture && &capture->queue_ == &queue ? capture : nullptr;
}

Memory Capture::lend(size_t bytes) {
  const auto block = workspace_.find(bytes, lent_, queue_);
  if (!block) return nullptr;
  keep(block);
  lent_.push_back(block.get());
  return Memory(block->memory.get(), [this, block](std::byte*) { std::erase(lent_, block.get()); });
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
