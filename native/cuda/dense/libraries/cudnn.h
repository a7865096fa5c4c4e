// This header declares convolution, pooling, normalisation and activations through cuDNN.
#pragma once

#include "cuda/dense/libraries/library.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

namespace abi {
// This struct holds the functions that are loaded from cuDNN.
struct Cudnn {
  Library library;
  HOTROWS_CUDNN_FUNCTIONS(HOTROWS_LOAD_FUNCTION)
};
}  // namespace abi

// `Cudnn` runs ops with cuDNN. Each op returns false, or throws LibraryError, if cuDNN cannot run
// it.
class Cudnn {
 public:
  static constexpr const char* kName = "cuDNN";
  // This is an allowance for the GPU memory that the library's kernels and handle take outside our
  // pools.
  static constexpr size_t kOwnBytes = size_t{64} << 20;

  // Throws LibraryError.
  Cudnn(const std::string& file, OpQueue& queue);

  // Points cuDNN at the queue's current stream. Call this before each op, because a capture has its
  // own stream.
  void use_current_stream();
  bool convolve(Convolution convolution);
  bool pool(Pooling kind, const View& out, View x, const Window& window);
  bool normalise(Normalisation normalisation);
  bool activate(MapOp op, const View& out, View x);

  static int type_of(DType dtype);

 private:
  class Planner;
  // A `ConvolutionPlan` holds cuDNN's execution plan for one convolution.
  struct ConvolutionPlan {
    // The descriptors from which `executable` was built, which must outlive it.
    std::vector<Handle> parts;
    Handle executable;
    size_t workspace_bytes = 0;
    // The addresses of the last run are cached with their descriptor, because a loop uses the same
    // ones again.
    mutable std::array<void*, 4> addresses{};
    mutable Handle pack;
  };

  bool execute(const ConvolutionPlan& plan, const Convolution& convolution);
  Handle tensor(const View& view) const;
  Handle compact_tensor(DType dtype, std::array<int64_t, 4> shape) const;

  const abi::Cudnn api_;
  OpQueue& queue_;
  Handle handle_;
  cudaStream_t stream_ = nullptr;
  PlanCache<ConvolutionPlan> plans_;
};

}  // namespace hotrows::dense::gpu
