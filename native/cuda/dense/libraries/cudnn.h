#pragma once

#include "cuda/dense/libraries/library.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

namespace abi {
struct Cudnn {
  Library library;
  HOTROWS_CUDNN_FUNCTIONS(HOTROWS_LOAD_FUNCTION)
};
}  // namespace abi

// Each op returns false, or throws a LibraryError, if cuDNN has no kernel for it.
class Cudnn {
 public:
  static constexpr const char* kName = "cuDNN";
  // An allowance for what its kernels and its handle take of the GPU, outside our pools.
  static constexpr size_t kOwnBytes = size_t{64} << 20;

  // Throws LibraryError.
  Cudnn(const std::string& file, OpQueue& queue);

  // Call before each op, since a capture has a stream of its own.
  void use_current_stream();
  bool convolve(Convolution convolution);
  bool pool(Pooling kind, const View& out, View x, const Window& window);
  bool normalise(Normalisation normalisation);
  bool activate(MapOp op, const View& out, View x);

  static int type_of(DType dtype);

 private:
  class Planner;
  struct Plan {
    std::vector<Handle> parts;  // That the executable was made of, which must outlive it.
    Handle executable;
    size_t workspace_bytes = 0;
    // The addresses of its last run, which in a loop are those of the next.
    mutable std::array<void*, 4> addresses{};
    mutable Handle pack;
  };

  bool execute(const Plan& plan, const Convolution& convolution);
  Handle tensor(const View& view) const;
  Handle compact_tensor(DType dtype, std::array<int64_t, 4> shape) const;

  const abi::Cudnn api_;
  OpQueue& queue_;
  Handle handle_;
  cudaStream_t stream_ = nullptr;
  PlanCache<Plan> plans_;
};

}  // namespace hotrows::dense::gpu
