// This header declares matrix multiplication through cuBLASLt.
#pragma once

#include "cuda/dense/libraries/library.h"
#include "dense/device.h"

namespace hotrows::dense::gpu {

namespace abi {
// This struct holds the functions that are loaded from cuBLASLt.
struct CublasLt {
  Library library;
  HOTROWS_CUBLASLT_FUNCTIONS(HOTROWS_LOAD_FUNCTION)
};
}  // namespace abi

// `CublasLt` runs matmuls with cuBLASLt, and caches a plan for each combination of shapes.
class CublasLt {
 public:
  static constexpr const char* kName = "cuBLASLt";
  // This is an allowance for the GPU memory that the library's kernels and handle take outside our
  // pools.
  static constexpr size_t kOwnBytes = size_t{32} << 20;

  // Throws LibraryError.
  CublasLt(const std::string& file, OpQueue& queue);
  // Returns false, or throws LibraryError, if cuBLASLt cannot run this matmul.
  bool matmul(const Matmul& product);

 private:
  // A `MatmulPlan` holds a matmul's descriptors, and the algorithm that cuBLASLt chose for them.
  struct MatmulPlan {
    Handle operation, first, second, result;
    abi::Heuristic choice;
  };

  MatmulPlan plan(const Matmul& product);
  Handle layout(const View& matrix);
  void set_bias(MatmulPlan& plan, const Matmul& product);

  const abi::CublasLt api_;
  OpQueue& queue_;
  Handle handle_;
  PlanCache<MatmulPlan> plans_;
};

}  // namespace hotrows::dense::gpu
