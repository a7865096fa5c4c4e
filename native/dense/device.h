// The one interface between dense arrays and a device.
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

enum class Activation : uint8_t { kNone, kRelu, kGelu };

HOTROWS_HOST_DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kRelu ? math::relu(x) : math::gelu_tanh(x);
}

// out = activation(a b + bias). The matrices are [batch, rows, columns]; `out` and the bias, which
// has a value for each column, are compact.
struct Matmul {
  View out, a, b;
  std::optional<View> bias;
  Activation activation;
  bool tf32;
};

// How a filter or a pool moves over the axes after an array's first two.
struct Window {
  std::vector<int64_t> size, stride, dilation, before, after;
};

// `x` and `w` are as `out` is: compact, or so with their second axis moved last.
struct Convolution {
  View out, x, w;
  Window window;
  int64_t groups;
  bool tf32;
};

enum class Pooling : uint8_t { kMax, kAverage, kAverageWithPadding };

// `out` and `x` are compact and [batch, channels, rest]; the others are float32, by channel.
struct Normalisation {
  View out, x, scale, bias, mean, variance;
  double epsilon;
  bool measures;  // Whether to set the mean and the unbiased variance, from zeros, to the batch's.
};

// Ops that were captured once, with their addresses. It must not outlive its device.
class Graph {
 public:
  virtual ~Graph() = default;
  // They take their turn among the device's other ops.
  virtual void launch() = 0;
};

// Runs ops in the order of the calls, from any thread, and may return before they have run.
// Callers have checked shapes and dtypes, and pass no result that is empty.
class Device {
 public:
  virtual ~Device() = default;

  // Aligned to kAlignment, and free to be dropped while ops still use it. Throws OutOfMemory.
  virtual Memory allocate(size_t bytes) = 0;
  // Both are over once they return.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;

  virtual void map(MapOp op, const View& out, std::span<const View> inputs) = 0;
  virtual void reduce(ReduceOp op, const View& out, const View& in) = 0;
  virtual void matmul(const Matmul& product) = 0;
  // In both, `out` and `in` are compact and [outer, rows, inner], and the indices are in range.
  virtual void take(const View& out, const View& in, const int64_t* rows) = 0;
  // Row r of `out` is the sum, in order, of those listed from ends[r] up to ends[r + 1].
  virtual void sum_rows(const View& out, const View& in, const int64_t* rows,
                        const int64_t* ends) = 0;

  // Short cuts. One that returns false has done nothing, and the caller uses the ops above.
  virtual bool convolve(const Convolution&) { return false; }
  virtual bool pool(Pooling, const View&, const View&, const Window&) { return false; }
  virtual bool normalise(const Normalisation&) { return false; }
  virtual bool activate(MapOp, const View&, const View&) { return false; }

  // Returns the ops that this thread calls in `work`, which do not run now, and must have run
  // before. Null if the device cannot capture them.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>&) { return nullptr; }
  // The memory that all graphs share for the libraries to work in.
  virtual size_t graph_bytes() { return 0; }

  // For sharing memory with other libraries. Streams are numbered as in DLPack.
  virtual uintptr_t stream() const { return 0; }
  virtual void wait_for_stream(uintptr_t) {}   // Later ops wait for that stream's work so far.
  virtual void make_stream_wait(uintptr_t) {}  // The reverse.
  virtual void wait_for_all_streams() {}
  virtual void synchronize() {}

  // How often each library, or the kernel that stands in for it, has run.
  virtual std::map<std::string, uint64_t> calls() const { return {}; }
  // Why each library that was needed could not be used.
  virtual std::map<std::string, std::string> missing() const { return {}; }
};

// The files to try for each, in order, when it is first needed.
struct Libraries {
  std::vector<std::string> cublaslt, cudnn;
  bool direct_convolution = true;  // Off to time cuDNN beside it.
};

std::unique_ptr<Device> make_cpu_device();
// Throws Unavailable. An engine gives its budget, which must outlive the device; the device then
// keeps little memory, and leaves the engine's requests room to run in.
std::unique_ptr<Device> make_cuda_device(int ordinal, const Libraries& libraries,
                                         MemoryBudget* budget);

}  // namespace hotrows::dense
