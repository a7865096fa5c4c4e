// This file loads cuDNN, and implements the ops that need no plan.
#include "cuda/dense/libraries/cudnn.h"

#include <algorithm>

namespace hotrows::dense::gpu {
namespace {

std::vector<int> ints(std::span<const int64_t> numbers) {
  if (std::ranges::any_of(numbers, [](int64_t n) { return n < 0 || n > INT32_MAX; })) {
    throw LibraryError("a number is beyond an int");
  }
  return {numbers.begin(), numbers.end()};
}

// Loads cuDNN with its sub-libraries. The main library only forwards to them, and would end the
// process if it could not find one.
Library load_with_sublibraries(const std::string& file) {
  const Library main(file);
  const std::string folder = file.substr(0, file.rfind('/') + 1);
  for (const char* part : {"libcudnn_graph.so.9", "libcudnn_ops.so.9"}) Library(folder + part);
  return main;
}

}  // namespace

Cudnn::Cudnn(const std::string& file, OpQueue& queue)
    : api_{load_with_sublibraries(file)},
      queue_(queue),
      handle_(make_handle(api_.cudnnCreate, api_.cudnnDestroy)) {}

void Cudnn::use_current_stream() {
  if (stream_ == queue_.stream()) return;
  api_.cudnnSetStream(handle_.get(), queue_.stream());
  stream_ = queue_.stream();
}

int Cudnn::type_of(DType dtype) {
  if (dtype == DType::kFloat32) return abi::CUDNN_DATA_FLOAT;
  return dtype == DType::kFloat16 ? abi::CUDNN_DATA_HALF : abi::CUDNN_DATA_BFLOAT16;
}

Handle Cudnn::tensor(const View& view) const {
  if (view.size() > INT32_MAX) throw LibraryError("the array is too large");
  Handle made = make_handle(api_.cudnnCreateTensorDescriptor, api_.cudnnDestroyTensorDescriptor);
  api_.cudnnSetTensorNdDescriptor(made.get(), type_of(view.dtype), view.rank,
                                  ints(view.extents()).data(),
                                  ints({view.strides.data(), view.extents().size()}).data());
  return made;
}

Handle Cudnn::compact_tensor(DType dtype, std::array<int64_t, 4> shape) const {
  const auto [n, c, h, w] = shape;
  return tensor({nullptr, 0, dtype, 4, {n, c, h, w}, {c * h * w, h * w, w, 1}});
}

bool Cudnn::activate(MapOp op, const View& out, View x) {
  const Memory copy = align(x, queue_);
  const int mode = op == MapOp::kRelu   ? abi::CUDNN_ACTIVATION_RELU
                   : op == MapOp::kTanh ? abi::CUDNN_ACTIVATION_TANH
                                        : abi::CUDNN_ACTIVATION_SIGMOID;
  const Handle function =
      make_handle(api_.cudnnCreateActivationDescriptor, api_.cudnnDestroyActivationDescriptor);
  api_.cudnnSetActivationDescriptor(function.get(), mode, abi::CUDNN_PROPAGATE_NAN, 0);
  const Handle flat = compact_tensor(x.dtype, {1, 1, 1, x.size()});
  api_.cudnnActivationForward(handle_.get(), function.get(), &kOne, flat.get(), x.data, &kZero,
                              flat.get(), out.data);
  return true;
}

bool Cudnn::pool(Pooling kind, const View& out, View x, const Window& window) {
  for (size_t i = 0; i < window.size.size(); ++i) {
    const int64_t size = window.size[i], padding = window.before[i];
    const int64_t extent = (x.shape[2 + i] + 2 * padding - size) / window.stride[i] + 1;
    const bool plain = window.dilation[i] == 1 && padding == window.after[i] && padding < size &&
                       x.shape[2 + i] + 2 * padding >= size;
    if (!plain || out.shape[2 + i] != extent) return false;
  }
  const Memory copy = align(x, queue_);
  constexpr int kModes[] = {abi::CUDNN_POOLING_MAX,
                            abi::CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING,
                            abi::CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING};
  const Handle pooling =
      make_handle(api_.cudnnCreatePoolingDescriptor, api_.cudnnDestroyPoolingDescriptor);
  api_.cudnnSetPoolingNdDescriptor(
      pooling.get(), kModes[static_cast<int>(kind)], abi::CUDNN_PROPAGATE_NAN, window.size.size(),
      ints(window.size).data(), ints(window.before).data(), ints(window.stride).data());
  api_.cudnnPoolingForward(handle_.get(), pooling.get(), &kOne, tensor(x).get(), x.data, &kZero,
                           tensor(out).get(), out.data);
  return true;
}

bool Cudnn::normalise(Normalisation n) {
  // Statistics that the op writes are newly allocated, and so aligned. `align` never replaces them
  // with copies.
  const Memory copies[] = {align(n.x, queue_), align(n.scale, queue_), align(n.bias, queue_),
                           align(n.mean, queue_), align(n.variance, queue_)};
  const Handle data = compact_tensor(n.x.dtype, {n.x.shape[0], n.x.shape[1], n.x.shape[2], 1});
  const Handle channels = compact_tensor(DType::kFloat32, {1, n.x.shape[1], 1, 1});
  if (n.measures) {
    api_.cudnnBatchNormalizationForwardTraining(
        handle_.get(), abi::CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, data.get(), n.x.data,
        data.get(), n.out.data, channels.get(), n.scale.data, n.bias.data, 1, n.mean.data,
        n.variance.data, n.epsilon, nullptr, nullptr);
  } else {
    api_.cudnnBatchNormalizationForwardInference(
        handle_.get(), abi::CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, data.get(), n.x.data,
        data.get(), n.out.data, channels.get(), n.scale.data, n.bias.data, n.mean.data,
        n.variance.data, n.epsilon);
  }
  return true;
}

}  // namespace hotrows::dense::gpu
