// This header defines the interface between dense arrays and a device. cpu/dense/ and cuda/dense/
// implement it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dense/families.h"
#include "dense/reductions.h"
#include "dense/view.h"
#include "memory/budget.h"

namespace hotrows::dense {

// An `Activation` is a function that a matmul applies to its result.
enum class Activation : uint8_t { kNone, kRelu, kGelu };

HOTROWS_HOST_DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kRelu ? math::relu(x) : math::gelu_tanh(x);
}

// A `Matmul` describes out = activation(a b + bias). The matrices have the shape [batch, rows,
// columns], and the bias has a value for each column. `out` and the bias are compact.
struct Matmul {
  View out, a, b;
  std::optional<View> bias;
  Activation activation;
  bool tf32;
};

// A `Window` describes how a convolution's filter or a pooling window moves along the spatial axes,
// which are the axes after the first two. `before` and `after` are the padding.
struct Window {
  std::vector<int64_t> size, stride, dilation, before, after;
};

// A `Convolution` describes the convolution of `x` with the filters `w`. All three arrays have the
// same layout: either compact, or compact with the second axis (the channels) last.
struct Convolution {
  View out, x, w;
  Window window;
  int64_t groups;
  bool tf32;
};

// A `Pooling` says how the values in a window are combined.
enum class Pooling : uint8_t { kMax, kAverage, kAverageWithPadding };

// A `Normalisation` describes a batch normalisation. `out` and `x` are compact, with the shape
// [batch, channels, rest]. The other arrays hold one float32 for each channel.
struct Normalisation {
  View out, x, scale, bias, mean, variance;
  double epsilon;
  // If set, the op stores the batch's mean and unbiased variance in those arrays, which must start
  // as zeros.
  bool measures;
};

// A `Graph` is a captured sequence of ops with fixed addresses, which can be replayed. It must not
// outlive its device.
class Graph {
 public:
  virtual ~Graph() = default;
  // Queues the ops, in order with the device's other ops.
  virtual void launch() = 0;
};

// A `Device` runs dense ops in the order of the calls. Any thread may call it, and a call may
// return before its op has run. Callers must have validated shapes and dtypes, and must not pass an
// empty result.
class Device {
 public:
  virtual ~Device() = default;

  // Returns memory aligned to kAlignment, which may be released while queued ops still use it.
  // Throws OutOfMemory.
  virtual Memory allocate(size_t bytes) = 0;
  // Copies between the host and the device, in either direction. The copy is complete when the call
  // returns.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  virtual void map(MapOp op, const View& out, std::span<const View> inputs) = 0;
  virtual void reduce(ReduceOp op, const View& out, const View& in) = 0;
  virtual void matmul(const Matmul& product) = 0;
  // For `take` and `sum_rows`, `out` and `in` are compact with the shape [outer, rows, inner], and
  // the indices are in range. `take` copies the rows listed in `rows`.
  virtual void take(const View& out, const View& in, const int64_t* rows) = 0;
  // Sets row r of `out` to the sum, in order, of the input rows listed in `rows` from position
  // ends[r] up to ends[r + 1].
  virtual void sum_rows(const View& out, const View& in, const int64_t* rows,
                        const int64_t* ends) = 0;

  // These are optional fast paths. One that returns false has done nothing, and the caller builds
  // the result from the ops above.
  virtual bool convolve(const Convolution&) { return false; }
  virtual bool pool(Pooling, const View&, const View&, const Window&) { return false; }
  virtual bool normalise(const Normalisation&) { return false; }
  virtual bool activate(MapOp, const View&, const View&) { return false; }

  // Captures the ops that this thread calls in `work`, without running them. The same ops must have
  // run before. It returns null if the device cannot capture them.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>&) { return nullptr; }
  // Returns the size of the workspace for cuBLASLt and cuDNN that all graphs share.
  virtual size_t graph_bytes() { return 0; }

  // The next methods order work with other libraries that share arrays with this device. Streams
  // are numbered as in DLPack.
  virtual uintptr_t stream() const { return 0; }
  // Later ops wait for the work already queued on that stream.
  virtual void wait_for_stream(uintptr_t) {}
  virtual void make_stream_wait(uintptr_t) {}  // That stream waits for the ops already queued here.
  virtual void wait_for_all_streams() {}
  virtual void synchronize() {}

  // Returns how often each library, and each of our kernels that can replace one, has run.
  virtual std::map<std::string, uint64_t> calls() const { return {}; }
  // Returns, for each library that was needed but could not be used, the reason.
  virtual std::map<std::string, std::string> missing() const { return {}; }
};

// `Libraries` lists the files to try, in order, when cuBLASLt or cuDNN is first needed.
struct Libraries {
  std::vector<std::string> cublaslt, cudnn;
  bool direct_convolution = true;  // Turn this off to compare our kernel's speed with cuDNN's.
};

std::unique_ptr<Device> make_cpu_device();
// Throws Unavailable. If the GPU is shared with an engine, pass the engine's budget, which must
// outlive the device. The device then caches little memory, and leaves room for the engine's
// requests.
std::unique_ptr<Device> make_cuda_device(int ordinal, const Libraries& libraries,
                                         MemoryBudget* budget);

}  // namespace hotrows::dense
