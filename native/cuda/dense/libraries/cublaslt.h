#pragma once

#include "cuda/dense/libraries/library.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

namespace abi {
struct CublasLt {
  Library library;
  HOTROWS_CUBLASLT_FUNCTIONS(HOTROWS_LOAD_FUNCTION)
};
}  // namespace abi

class CublasLt {
 public:
  static constexpr const char* kName = "cuBLASLt";
  // An allowance for what its kernels and its handle take of the GPU, outside our pools.
  static constexpr size_t kOwnBytes = size_t{32} << 20;

  // Throws LibraryError.
  CublasLt(const std::string& file, OpQueue& queue);
  // False, or a LibraryError, if it has no kernel for this.
  bool matmul(const Matmul& product);

 private:
  struct Plan {
    Handle operation, first, second, result;
    abi::Heuristic choice;
  };

  Plan plan(const Matmul& product);
  Handle layout(const View& matrix);
  void set_bias(Plan& plan, const Matmul& product);

  const abi::CublasLt api_;
  OpQueue& queue_;
  Handle handle_;
  PlanCache<Plan> plans_;
};

}  // namespace hotrows::dense::gpu
