// This header declares the part of the binary interfaces of cuBLASLt and cuDNN 9 that we use, so
// that a build needs neither library's headers. tests/dense/test_libraries.py compares each line
// with the real headers.
//
// Handles and descriptors are declared as pointers, and enums as ints.
#pragma once

#include <cstddef>
#include <cstdint>

// Formatting is off, because clang-format finds no stable layout for a list this long.
// clang-format off
#define HOTROWS_LIBRARY_CONSTANTS(X) \
  X(CUDA_R_32F, 0) \
  X(CUDA_R_16F, 2) \
  X(CUDA_R_16BF, 14) \
  X(CUBLAS_COMPUTE_32F, 68) \
  X(CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
  X(CUBLAS_OP_N, 0) \
  X(CUBLAS_OP_T, 1) \
  X(CUBLASLT_MATMUL_DESC_TRANSA, 3) \
  X(CUBLASLT_MATMUL_DESC_TRANSB, 4) \
  X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7) \
  X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
  X(CUBLASLT_EPILOGUE_DEFAULT, 1) \
  X(CUBLASLT_EPILOGUE_RELU, 2) \
  X(CUBLASLT_EPILOGUE_BIAS, 4) \
  X(CUBLASLT_EPILOGUE_RELU_BIAS, 6) \
  X(CUBLASLT_EPILOGUE_GELU, 32) \
  X(CUBLASLT_EPILOGUE_GELU_BIAS, 36) \
  X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5) \
  X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
  X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
  X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8) \
  X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2) \
  X(CUDNN_DATA_FLOAT, 0) \
  X(CUDNN_DATA_HALF, 2) \
  X(CUDNN_DATA_BFLOAT16, 9) \
  X(CUDNN_CROSS_CORRELATION, 1) \
  X(CUDNN_PROPAGATE_NAN, 1) \
  X(CUDNN_BATCHNORM_SPATIAL, 1) \
  X(CUDNN_ACTIVATION_SIGMOID, 0) \
  X(CUDNN_ACTIVATION_RELU, 1) \
  X(CUDNN_ACTIVATION_TANH, 2) \
  X(CUDNN_POOLING_MAX, 0) \
  X(CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING, 1) \
  X(CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING, 2) \
  X(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, 1) \
  X(CUDNN_BACKEND_ENGINE_DESCRIPTOR, 2) \
  X(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3) \
  X(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4) \
  X(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5) \
  X(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, 10) \
  X(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15) \
  X(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16) \
  X(CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17) \
  X(CUDNN_TYPE_HANDLE, 0) \
  X(CUDNN_TYPE_DATA_TYPE, 1) \
  X(CUDNN_TYPE_INT64, 3) \
  X(CUDNN_TYPE_FLOAT, 4) \
  X(CUDNN_TYPE_VOID_PTR, 6) \
  X(CUDNN_TYPE_CONVOLUTION_MODE, 7) \
  X(CUDNN_TYPE_HEUR_MODE, 8) \
  X(CUDNN_TYPE_NUMERICAL_NOTE, 11) \
  X(CUDNN_TYPE_BACKEND_DESCRIPTOR, 15) \
  X(CUDNN_TYPE_BEHAVIOR_NOTE, 19) \
  X(CUDNN_HEUR_MODE_FALLBACK, 2) \
  X(CUDNN_HEUR_MODE_A, 3) \
  X(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, 100) \
  X(CUDNN_ATTR_CONVOLUTION_CONV_MODE, 101) \
  X(CUDNN_ATTR_CONVOLUTION_DILATIONS, 102) \
  X(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 103) \
  X(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 104) \
  X(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 105) \
  X(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, 106) \
  X(CUDNN_ATTR_ENGINEHEUR_MODE, 200) \
  X(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201) \
  X(CUDNN_ATTR_ENGINEHEUR_RESULTS, 202) \
  X(CUDNN_ATTR_ENGINECFG_ENGINE, 300) \
  X(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400) \
  X(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401) \
  X(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 700) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 701) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, 702) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, 703) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, 704) \
  X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, 705) \
  X(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800) \
  X(CUDNN_ATTR_OPERATIONGRAPH_OPS, 801) \
  X(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900) \
  X(CUDNN_ATTR_TENSOR_DATA_TYPE, 901) \
  X(CUDNN_ATTR_TENSOR_DIMENSIONS, 902) \
  X(CUDNN_ATTR_TENSOR_STRIDES, 903) \
  X(CUDNN_ATTR_TENSOR_UNIQUE_ID, 906) \
  X(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000) \
  X(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001) \
  X(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003) \
  X(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, 1303) \
  X(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, 1305) \
  X(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 0) \
  X(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, 1) \
  X(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 2) \
  X(CUDNN_NUMERICAL_NOTE_FFT, 3) \
  X(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 4) \
  X(CUDNN_NUMERICAL_NOTE_WINOGRAD, 5) \
  X(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION, 0)
// clang-format on

// Each function returns a status, which is 0 for success.
#define HOTROWS_CUBLASLT_FUNCTIONS(X)                                                        \
  X(cublasLtCreate, void**)                                                                  \
  X(cublasLtDestroy, void*)                                                                  \
  X(cublasLtMatmulDescCreate, void**, int, int)                                              \
  X(cublasLtMatmulDescDestroy, void*)                                                        \
  X(cublasLtMatmulDescSetAttribute, void*, int, In, size_t)                                  \
  X(cublasLtMatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                    \
  X(cublasLtMatrixLayoutDestroy, void*)                                                      \
  X(cublasLtMatrixLayoutSetAttribute, void*, int, In, size_t)                                \
  X(cublasLtMatmulPreferenceCreate, void**)                                                  \
  X(cublasLtMatmulPreferenceDestroy, void*)                                                  \
  X(cublasLtMatmulPreferenceSetAttribute, void*, int, In, size_t)                            \
  X(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int,    \
    Heuristic*, int*)                                                                        \
  X(cublasLtMatmul, void*, void*, In, In, void*, In, void*, In, In, void*, void*, void*, In, \
    void*, size_t, void*)

#define HOTROWS_CUDNN_FUNCTIONS(X)                                                               \
  X(cudnnCreate, void**)                                                                         \
  X(cudnnDestroy, void*)                                                                         \
  X(cudnnSetStream, void*, void*)                                                                \
  X(cudnnBackendCreateDescriptor, int, void**)                                                   \
  X(cudnnBackendDestroyDescriptor, void*)                                                        \
  X(cudnnBackendSetAttribute, void*, int, int, int64_t, In)                                      \
  X(cudnnBackendGetAttribute, void*, int, int, int64_t, int64_t*, void*)                         \
  X(cudnnBackendFinalize, void*)                                                                 \
  X(cudnnBackendExecute, void*, void*, void*)                                                    \
  X(cudnnCreateTensorDescriptor, void**)                                                         \
  X(cudnnDestroyTensorDescriptor, void*)                                                         \
  X(cudnnSetTensorNdDescriptor, void*, int, int, const int*, const int*)                         \
  X(cudnnCreateActivationDescriptor, void**)                                                     \
  X(cudnnDestroyActivationDescriptor, void*)                                                     \
  X(cudnnSetActivationDescriptor, void*, int, int, double)                                       \
  X(cudnnActivationForward, void*, void*, In, void*, In, In, void*, void*)                       \
  X(cudnnCreatePoolingDescriptor, void**)                                                        \
  X(cudnnDestroyPoolingDescriptor, void*)                                                        \
  X(cudnnSetPoolingNdDescriptor, void*, int, int, int, const int*, const int*, const int*)       \
  X(cudnnPoolingForward, void*, void*, In, void*, In, In, void*, void*)                          \
  X(cudnnBatchNormalizationForwardInference, void*, int, In, In, void*, In, void*, void*, void*, \
    In, In, In, In, double)                                                                      \
  X(cudnnBatchNormalizationForwardTraining, void*, int, In, In, void*, In, void*, void*, void*,  \
    In, In, double, void*, void*, double, void*, void*)

namespace hotrows::dense::gpu::abi {

using In = const void*;

#define HOTROWS_CONSTANT(name, value) inline constexpr int name = value;
HOTROWS_LIBRARY_CONSTANTS(HOTROWS_CONSTANT)
#undef HOTROWS_CONSTANT

// `Heuristic` has the layout of cublasLtMatmulHeuristicResult_t.
struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

}  // namespace hotrows::dense::gpu::abi
