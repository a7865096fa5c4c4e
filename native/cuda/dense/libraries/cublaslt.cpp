// cuBLASLt's matrices are column-major and ours are row-major, so this file asks it for the
// transposed product, B' A'.
#include "cuda/dense/libraries/cublaslt.h"

namespace hotrows::dense::gpu {
namespace {

constexpr uint64_t kMaxWorkspace = uint64_t{32} << 20;  // NVIDIA advises this size for Hopper.

int type_of(DType dtype) {
  if (dtype == DType::kFloat32) return abi::CUDA_R_32F;
  return dtype == DType::kFloat16 ? abi::CUDA_R_16F : abi::CUDA_R_16BF;
}

// A `MatrixLayout` describes a matrix as contiguous lines, which are its rows if possible and
// otherwise its columns.
struct MatrixLayout {
  bool by_rows;
  int64_t length, lines, pitch;

  explicit MatrixLayout(const View& matrix) {
    for (int inner : {2, 1}) {
      const int outer = 3 - inner;
      by_rows = inner == 2;
      length = matrix.shape[inner];
      lines = matrix.shape[outer];
      pitch = lines == 1 ? length : matrix.strides[outer];
      const bool contiguous = length == 1 || matrix.strides[inner] == 1;
      if (contiguous && pitch >= length && std::max(pitch, lines) <= INT32_MAX) return;
    }
    throw LibraryError("a matrix is neither by rows nor by columns");
  }
};

int64_t batch_stride(const View& matrix) { return matrix.shape[0] > 1 ? matrix.strides[0] : 0; }

uint32_t alignment(const View& matrix) {
  const int64_t steps = (MatrixLayout(matrix).pitch | batch_stride(matrix)) * size_of(matrix.dtype);
  return alignment_of(matrix.data, alignment_of(steps, kBestAlignment));
}

int epilogue_of(const Matmul& product) {
  constexpr int kEpilogues[][2] = {{abi::CUBLASLT_EPILOGUE_DEFAULT, abi::CUBLASLT_EPILOGUE_BIAS},
                                   {abi::CUBLASLT_EPILOGUE_RELU, abi::CUBLASLT_EPILOGUE_RELU_BIAS},
                                   {abi::CUBLASLT_EPILOGUE_GELU, abi::CUBLASLT_EPILOGUE_GELU_BIAS}};
  return kEpilogues[static_cast<int>(product.activation)][product.bias.has_value()];
}

template <class Set, class Value>
void set(const Set& set_attribute, const Handle& on, int attribute, Value value) {
  set_attribute(on.get(), attribute, &value, sizeof value);
}

}  // namespace

CublasLt::CublasLt(const std::string& file, OpQueue& queue)
    : api_{Library(file)},
      queue_(queue),
      handle_(make_handle(api_.cublasLtCreate, api_.cublasLtDestroy)) {}

Handle CublasLt::layout(const View& matrix) {
  const MatrixLayout storage(matrix);
  if (matrix.shape[0] > INT32_MAX || batch_stride(matrix) < 0)
    throw LibraryError("an unusual batch");
  Handle made = make_handle(api_.cublasLtMatrixLayoutCreate, api_.cublasLtMatrixLayoutDestroy,
                            type_of(matrix.dtype), storage.length, storage.lines, storage.pitch);
  const auto& setter = api_.cublasLtMatrixLayoutSetAttribute;
  set(setter, made, abi::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t(matrix.shape[0]));
  set(setter, made, abi::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride(matrix));
  return made;
}

void CublasLt::set_bias(MatmulPlan& plan, const Matmul& product) {
  if (!product.bias) return;
  set(api_.cublasLtMatmulDescSetAttribute, plan.operation, abi::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
      product.bias->data);
}

CublasLt::MatmulPlan CublasLt::plan(const Matmul& product) {
  const bool tf32 = product.tf32 && product.out.dtype == DType::kFloat32;
  MatmulPlan plan{make_handle(api_.cublasLtMatmulDescCreate, api_.cublasLtMatmulDescDestroy,
                              tf32 ? abi::CUBLAS_COMPUTE_32F_FAST_TF32 : abi::CUBLAS_COMPUTE_32F,
                              abi::CUDA_R_32F),
                  layout(product.b),
                  layout(product.a),
                  layout(product.out),
                  {}};
  const auto describe = [&](int attribute, int value) {
    set(api_.cublasLtMatmulDescSetAttribute, plan.operation, attribute, value);
  };
  const auto transposition = [](const View& m) {
    return MatrixLayout(m).by_rows ? abi::CUBLAS_OP_N : abi::CUBLAS_OP_T;
  };
  describe(abi::CUBLASLT_MATMUL_DESC_TRANSA, transposition(product.b));
  describe(abi::CUBLASLT_MATMUL_DESC_TRANSB, transposition(product.a));
  describe(abi::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(product));
  set_bias(plan, product);

  const Handle preferences =
      make_handle(api_.cublasLtMatmulPreferenceCreate, api_.cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](int attribute, auto value) {
    set(api_.cublasLtMatmulPreferenceSetAttribute, preferences, attribute, value);
  };
  prefer(abi::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
  // Partial sums stay in float32, and are added in a fixed order.
  prefer(abi::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         abi::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(product.b));
  prefer(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(product.a));
  prefer(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(product.out));
  prefer(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(product.out));
  int found = 0;
  api_.cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.operation.get(), plan.first.get(),
                                      plan.second.get(), plan.result.get(), plan.result.get(),
                                      preferences.get(), 1, &plan.choice, &found);
  if (!found || plan.choice.state) throw LibraryError("no algorithm");
  return plan;
}

bool CublasLt::matmul(const Matmul& given) {
  Matmul product = given;
  // An unaligned bias is copied, because the heuristic cannot be told about the bias's alignment.
  const Memory bias = product.bias ? align(*product.bias, queue_) : nullptr;
  PlanKey key{{epilogue_of(product), product.tf32}};
  key.add(product.a).add(product.b).add(product.out);
  MatmulPlan* const found = plans_.find(key, queue_, [&] { return plan(product); });
  if (!found) return false;

  const size_t bytes = found->choice.workspace_bytes;
  const Memory workspace = bytes ? queue_.try_allocate(bytes) : nullptr;
  if (bytes && !workspace) return false;
  set_bias(*found, product);
  api_.cublasLtMatmul(handle_.get(), found->operation.get(), &kOne, product.b.data,
                      found->first.get(), product.a.data, found->second.get(), &kZero,
                      product.out.data, found->result.get(), product.out.data, found->result.get(),
                      found->choice.algorithm, workspace.get(), bytes, queue_.stream());
  return true;
}

}  // namespace hotrows::dense::gpu
