// This file implements the dense `Device` for NVIDIA GPUs.
#include "dense/device.h"

#include <mutex>
#include <numeric>
#include <utility>

#include "base/format.h"
#include "cuda/dense/kernels/kernels.h"
#include "cuda/dense/libraries/cublaslt.h"
#include "cuda/dense/libraries/cudnn.h"

namespace hotrows::dense {
namespace {

using cuda::check;
using Scope = cuda::Device::Scope;

// `LibraryUsage` counts the calls of each library, and records why a library is missing. It has its
// own lock, so it can be read while an op runs.
class LibraryUsage {
 public:
  void count(const char* kernel) {
    std::lock_guard lock(mutex_);
    ++calls_[kernel];
  }
  void miss(const char* library, const std::string& why) {
    std::lock_guard lock(mutex_);
    missing_[library] = why;
    if (why.empty()) missing_.erase(library);
  }
  auto calls() const {
    std::lock_guard lock(mutex_);
    return calls_;
  }
  auto missing() const {
    std::lock_guard lock(mutex_);
    return missing_;
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, uint64_t> calls_{
      {gpu::CublasLt::kName, 0}, {gpu::Cudnn::kName, 0}, {"tiled", 0}, {"direct", 0}};
  std::map<std::string, std::string> missing_;
};

// A `LazyLibrary` loads cuBLASLt or cuDNN at its first use, and charges the budget for it.
template <class Library>
class LazyLibrary {
 public:
  LazyLibrary(std::vector<std::string> files, gpu::OpQueue& queue, MemoryBudget& budget,
              LibraryUsage& usage)
      : files_(std::move(files)), queue_(queue), budget_(budget), usage_(usage) {}

  // Calls `use` with the library. It returns false if the library is missing or does not support
  // the op.
  template <class Use>
  bool operator()(Use use) try {
    if (!library_ && !files_.empty()) load();
    if (!library_ || !use(*library_)) return false;
    usage_.count(Library::kName);
    return true;
  } catch (const gpu::LibraryError&) {
    queue_.check_alive();
    return false;
  }

  void unload() { library_.reset(); }

 private:
  void load() {
    if (!budget_.charge(Library::kOwnBytes, kHeadroom / 2)) {
      return usage_.miss(Library::kName, concat("it needs ", format_bytes(Library::kOwnBytes),
                                                ", which --memory does not leave"));
    }
    std::string why;
    for (const std::string& file : std::exchange(files_, {})) {
      try {
        library_.emplace(file, queue_);
        return usage_.miss(Library::kName, "");
      } catch (const gpu::LibraryError& error) {
        queue_.check_alive();
        if (why.empty()) why = concat(quote(file), " does not load: ", quote(error.what()));
      }
    }
    budget_.refund(Library::kOwnBytes);
    usage_.miss(Library::kName, why);
  }

  std::vector<std::string> files_;  // The files that have not been tried yet.
  gpu::OpQueue& queue_;
  MemoryBudget& budget_;
  LibraryUsage& usage_;
  std::optional<Library> library_;
};

// `CudaDevice` runs dense ops on one GPU. It uses cuBLASLt and cuDNN where they are available and
// suitable, and otherwise our own kernels.
class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, const Libraries& libraries, MemoryBudget* budget)
      : budget_(budget ? *budget : no_cap_),
        device_(ordinal, budget_),
        queue_(device_, budget_, budget != nullptr),
        cublaslt_(libraries.cublaslt, queue_, budget_, usage_),
        cudnn_(libraries.cudnn, queue_, budget_, usage_),
        direct_convolution_(libraries.direct_convolution) {
    const Scope scope(device_);
    device_.load_first_kernels(gpu::load_rows_kernels);
    gpu::load_map_kernels();
    gpu::load_transpose_kernels();
    gpu::load_reduce_kernels();
    gpu::load_matmul_kernels();
    gpu::load_filter_kernels();
    gpu::load_pool_kernels();
  }
  ~CudaDevice() override {
    const Scope scope(device_);
    cudaStreamSynchronize(queue_.own_stream());
    cudnn_.unload();
    cublaslt_.unload();
    queue_.release_blocks();
  }

  Memory allocate(size_t bytes) override {
    const Scope scope(device_);
    return queue_.allocate(bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override {
    const Scope scope(device_);
    // Otherwise a copy of pageable memory would wait for the stream inside the driver.
    queue_.synchronize();
    cuda::copy_async(to, from, bytes, queue_.own_stream());
    queue_.synchronize();
  }

  void map(MapOp op, const View& out, std::span<const View> inputs) override {
    run([&] { gpu::map(op, out, inputs, queue_); });
  }
  void reduce(ReduceOp op, const View& out, const View& in) override {
    run([&] { gpu::reduce(op, out, in, queue_); });
  }
  void matmul(const Matmul& product) override {
    run([&] {
      if (product.a.size() && cublaslt_([&](auto& library) { return library.matmul(product); }))
        return;
      gpu::tiled_matmul(product, queue_);
      usage_.count("tiled");
    });
  }
  void take(const View& out, const View& in, const int64_t* rows) override {
    run([&] { gpu::take(out, in, rows, queue_); });
  }
  void sum_rows(const View& out, const View& in, const int64_t* rows,
                const int64_t* ends) override {
    run([&] { gpu::sum_rows(out, in, rows, ends, queue_); });
  }

  bool convolve(const Convolution& convolution) override {
    const bool can = direct_convolution_ && gpu::can_filter_directly(convolution);
    if (!can || !gpu::should_filter_directly(convolution, queue_)) {
      if (by_cudnn([&](gpu::Cudnn& library) { return library.convolve(convolution); })) return true;
      if (!can) return false;
    }
    run([&] { gpu::filter_directly(convolution, queue_); });
    usage_.count("direct");
    return true;
  }
  bool pool(Pooling kind, const View& out, const View& x, const Window& window) override {
    // One thread loops over a whole window, so large windows are faster as a reduction.
    constexpr double kMaxTaps = 1024;
    if (std::accumulate(window.size.begin(), window.size.end(), 1.0, std::multiplies()) > kMaxTaps)
      return false;
    const bool done =
        by_cudnn([&](gpu::Cudnn& library) { return library.pool(kind, out, x, window); });
    // cuDNN gives a finite maximum for a window that is all minus infinity, so our kernel corrects
    // those results.
    if (!done || kind == Pooling::kMax) run([&] { gpu::pool(kind, out, x, window, done, queue_); });
    return true;
  }
  bool normalise(const Normalisation& normalisation) override {
    return by_cudnn([&](gpu::Cudnn& library) { return library.normalise(normalisation); });
  }
  bool activate(MapOp op, const View& out, const View& x) override {
    return by_cudnn([&](gpu::Cudnn& library) { return library.activate(op, out, x); });
  }

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    std::lock_guard lock(capturing_);
    const Scope scope(device_);
    if (!capture_stream_) capture_stream_ = device_.make_stream(cuda::Priority::kBackground);
    try {
      gpu::Capture capture(device_, queue_, capture_stream_.get(), workspace_);
      work();
      return capture.finish();
    } catch (const DeviceError&) {
      // A capture fails, for example, if another library synchronises the whole device meanwhile.
      queue_.check_alive();
      return nullptr;
    }
  }

  size_t graph_bytes() override { return workspace_.bytes(); }

  uintptr_t stream() const override { return reinterpret_cast<uintptr_t>(queue_.own_stream()); }
  // DLPack's numbers for the two default streams are CUDA's own handles.
  void wait_for_stream(uintptr_t other) override { order(other, stream()); }
  void make_stream_wait(uintptr_t other) override { order(stream(), other); }
  void wait_for_all_streams() override {
    // From CUDA 12.5, one event can cover all streams of a context, so the host need not wait.
    static const auto record_event =
        cuda::driver_function<CUresult (*)(CUcontext, CUevent)>("cuCtxRecordEvent");
    const Scope scope(device_);
    const cuda::OwnedEvent event = gpu::make_event();
    if (record_event && record_event(device_.context(), event.get()) == CUDA_SUCCESS) {
      check(cudaStreamWaitEvent(queue_.own_stream(), event.get()), "ordering streams");
    } else {
      check(cudaDeviceSynchronize(), "waiting for the GPU");
    }
  }
  void synchronize() override {
    const Scope scope(device_);
    queue_.synchronize();
  }

  std::map<std::string, uint64_t> calls() const override { return usage_.calls(); }
  std::map<std::string, std::string> missing() const override { return usage_.missing(); }

 private:
  template <class Op>
  void run(Op op) {
    std::lock_guard lock(mutex_);
    const Scope scope(device_);
    op();
    queue_.throttle();
  }

  template <class Use>
  bool by_cudnn(Use use) {
    bool done = false;
    run([&] {
      done = cudnn_([&](gpu::Cudnn& library) {
        library.use_current_stream();
        return use(library);
      });
    });
    return done;
  }

  void order(uintptr_t first, uintptr_t then) {
    if (first == then) return;
    const Scope scope(device_);
    const cuda::OwnedEvent event = gpu::make_event();
    check(cudaEventRecord(event.get(), reinterpret_cast<cudaStream_t>(first)), "ordering streams");
    check(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(then), event.get()),
          "ordering streams");
  }

  MemoryBudget no_cap_;
  MemoryBudget& budget_;
  cuda::Device device_;
  gpu::OpQueue queue_;
  std::mutex capturing_;
  cuda::OwnedStream capture_stream_;
  gpu::Workspace workspace_;
  LibraryUsage usage_;
  std::mutex mutex_;  // This guards the libraries and `OpQueue::throttle`.
  LazyLibrary<gpu::CublasLt> cublaslt_;
  LazyLibrary<gpu::Cudnn> cudnn_;
  const bool direct_convolution_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int ordinal, const Libraries& libraries,
                                         MemoryBudget* budget) {
  return std::make_unique<CudaDevice>(ordinal, libraries, budget);
}

}  // namespace hotrows::dense
