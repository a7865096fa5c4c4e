// This file implements `Stream` and `Backend` for NVIDIA GPUs.
#include "device/backend.h"

#include "base/errors.h"
#include "base/format.h"
#include "cuda/common/lengths.h"
#include "cuda/common/region.h"
#include "cuda/common/scratch_pool.h"
#include "cuda/read/read.h"
#include "cuda/search/searcher.h"
#include "cuda/write/sort.h"
#include "cuda/write/write.h"
#include "memory/host_memory.h"

namespace hotrows {
namespace {

using cuda::check;
using Scope = cuda::Device::Scope;

// A read stream keeps room for this many row addresses, so that a small read of a keyed table needs
// no allocation.
constexpr size_t kSpareAddresses = 1 << 16;

cuda::Priority priority_of(StreamKind kind) {
  // Reads of a table wait while a write to it applies, so large writes come before large reads.
  if (kind == StreamKind::kLargeWrites) return cuda::Priority::kLargeWrite;
  return kind == StreamKind::kLargeReads ? cuda::Priority::kBackground : cuda::Priority::kUrgent;
}

// A `CudaStream` runs batches of reads or of writes on one CUDA stream.
class CudaStream final : public Stream {
 public:
  CudaStream(const cuda::Device& device, StreamKind kind)
      : device_(device), stream_(device.make_stream(priority_of(kind))) {
    if (kind == StreamKind::kSmallReads || kind == StreamKind::kLargeReads)
      spare_ = device.scratch(kSpareAddresses * sizeof(int64_t), stream_.get());
    device.scratch_pool().add_stream(stream_.get());
  }
  ~CudaStream() override {
    const Scope scope(device_);
    device_.scratch_pool().remove_stream(stream_.get());
    spare_.reset();
  }

  void read(std::span<const ReadPart> parts) override {
    const Scope scope(device_);
    const std::span spare(reinterpret_cast<int64_t*>(spare_.get()), spare_ ? kSpareAddresses : 0);
    cuda::read(parts, spare, device_, stream_.get());
  }

  void prepare(std::span<Job* const> jobs) override {
    const Scope scope(device_);
    prepared_ = cuda::prepare(jobs, device_, stream_.get());
  }

  void apply(std::span<const Wave> waves, std::span<const Refill> refills) override {
    const Scope scope(device_);
    cuda::apply(waves, prepared_, stream_.get());
    cuda::refill(refills, stream_.get());
    prepared_ = {};
  }

  void abandon() override {
    const Scope scope(device_);
    prepared_ = {};
  }

  bool done() override {
    const Scope scope(device_);
    const cudaError_t status = cudaStreamQuery(stream_.get());
    if (status == cudaErrorNotReady) return false;
    check(status, "running a batch");
    return true;
  }

 private:
  const cuda::Device& device_;
  cuda::OwnedStream stream_;
  Memory spare_;
  cuda::Prepared prepared_;
};

// `CudaBackend` manages the tables' memory on one GPU. Its constructor loads the kernels for reads
// and writes.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal) : device_(ordinal, budget_) {
    const Scope scope(device_);
    device_.load_first_kernels(cuda::load_init_kernels);
    cuda::load_read_kernels();
    cuda::load_prepare_kernels();
    cuda::load_apply_kernels();
    blocking(0, [&](cudaStream_t stream) { cuda::load_sort_kernels(device_, stream); });
    cuda::load_length_kernels();
    lengths_stream_ = device_.make_stream(cuda::Priority::kUrgent);
    device_.scratch_pool().add_stream(lengths_stream_.get());
  }
  ~CudaBackend() override {
    const Scope scope(device_);
    device_.scratch_pool().remove_stream(lengths_stream_.get());
    lengths_stream_.reset();
  }

  std::string device() const override { return concat("cuda:", device_.ordinal()); }
  std::string device_name() const override { return device_.properties().name; }
  std::string device_uuid() const override {
    std::string uuid = "GPU";
    for (int i = 0; const unsigned char byte : device_.properties().uuid.bytes) {
      if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) uuid += '-';
      uuid += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
      ++i;
    }
    return uuid;
  }
  DeviceMemory physical_memory() const override { return device_.memory(); }
  void release_cached() override { device_.release_scratch(); }
  bool shares_host_memory() const override { return false; }
  DeviceCosts costs() const override {
    return {.slice_bytes = size_t{1} << 30, .bus_byte = 16, .initial_byte = 4};
  }

  Memory allocate_block(size_t bytes, Placement placement) override {
    if (placement == Placement::kHost)
      return host_has_room(bytes) ? allocate_staging(bytes) : nullptr;
    if (!device_.has_room(bytes)) return nullptr;
    const Scope scope(device_);
    void* block = nullptr;
    if (!cuda::had_room(cudaMalloc(&block, bytes), "allocating a table")) return nullptr;
    return own(block, cudaFree);
  }

  Memory allocate_staging(size_t bytes) override {
    // cudaHostAlloc blocks all other calls for about 0.3 ms a megabyte. Pinning pages that are
    // ready is over ten times faster, and is done in chunks.
    constexpr size_t kChunkedFrom = size_t{1} << 20;
    if (auto region = bytes >= kChunkedFrom ? reserve_region(Placement::kHost, bytes) : nullptr) {
      if (Memory block = map_in_parallel(std::move(region), bytes)) return block;
    }
    const Scope scope(device_);
    void* block = nullptr;
    if (!cuda::had_room(cudaHostAlloc(&block, bytes, cudaHostAllocMapped), "pinning memory"))
      return nullptr;
    return own(block, cudaFreeHost);
  }

  std::unique_ptr<VirtualRegion> reserve_region(Placement placement,
                                                std::optional<size_t> bytes) override {
    return cuda::reserve(device_, placement, bytes);
  }

  void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard,
                  Placement placement) override {
    blocking((rows.slots - first) * rows.row_bytes(), [&](cudaStream_t stream) {
      cuda::initialise(rows, first, init, shard, placement, stream);
    });
  }
  void fill(float* values, size_t count, float value, Placement placement) override {
    blocking(count * sizeof(float),
             [&](cudaStream_t stream) { cuda::fill(values, count, value, placement, stream); });
  }
  void clear(void* device, size_t bytes) override {
    blocking(bytes, [&](cudaStream_t stream) {
      check(cudaMemsetAsync(device, 0, bytes, stream), "clearing memory");
    });
  }
  void copy(void* to, const void* from, size_t bytes, Placement placement) override {
    if (bytes == 0) return;
    if (placement == Placement::kHost) {
      memcpy(to, from, bytes);
      return;
    }
    blocking(bytes, [&](cudaStream_t stream) { cuda::copy_async(to, from, bytes, stream); });
  }
  void rehash(const IndexView& from, const IndexView& to) override {
    blocking(from.cell_count * sizeof(IndexCell),
             [&](cudaStream_t stream) { cuda::rehash(from, to, stream); });
  }
  Memory scan_lengths(const int64_t* lengths, uint32_t bags, std::span<uint64_t> sums,
                      uint64_t* has_long_bag) override {
    const Scope scope(device_);
    const cudaStream_t stream = lengths_stream_.get();
    const size_t bytes = sums.size() * (size_t{bags} + 1) * sizeof(uint32_t);
    Memory offsets = device_.scratch(bytes, stream);
    if (!offsets) throw cuda::no_scratch_error(bytes, "request", "bags");
    cuda::scan_lengths(lengths, bags, reinterpret_cast<uint32_t*>(offsets.get()), sums,
                       has_long_bag, stream);
    check(cudaStreamSynchronize(stream), "waiting for the GPU");
    // The job's owner frees the offsets, on a thread that may be using another GPU.
    return Memory(offsets.release(), [this, free = offsets.get_deleter()](std::byte* block) {
      const Scope scope(device_);
      free(block);
    });
  }

  std::unique_ptr<Stream> make_stream(StreamKind kind) override {
    const Scope scope(device_);
    return std::make_unique<CudaStream>(device_, kind);
  }
  std::unique_ptr<Searcher> make_searcher() override { return cuda::make_searcher(device_); }

 private:
  Memory own(void* block, cudaError_t (*free)(void*)) {
    return Memory(static_cast<std::byte*>(block), [this, free](std::byte* p) {
      const Scope scope(device_);
      free(p);
    });
  }

  // Runs `start` on a new stream and waits for it, so that it neither waits for other work nor
  // delays any. Work on few bytes, such as the health probe, has the priority of small requests.
  template <class Start>
  void blocking(size_t bytes, Start start) {
    const Scope scope(device_);
    const cuda::OwnedStream stream = device_.make_stream(
        bytes <= kSmallWork ? cuda::Priority::kUrgent : cuda::Priority::kBackground);
    start(stream.get());
    check(cudaStreamSynchronize(stream.get()), "waiting for the GPU");
  }

  cuda::Device device_;
  // All callers of `scan_lengths` share this stream, because making one takes longer than the scan.
  cuda::OwnedStream lengths_stream_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int ordinal) try {
  return std::make_unique<CudaBackend>(ordinal);
} catch (const std::runtime_error& error) {
  // An `Error` is not a runtime_error, so it passes through with its own message.
  throw Unavailable(
      concat("cuda:", ordinal, " is not usable (", error.what(), "); check nvidia-smi"));
}

void ignore_other_threads_captures() {
  const auto exchange = cuda::driver().cuThreadExchangeStreamCaptureMode;
  // In this mode, CUDA still rejects the calls that are unsafe in the thread's own capture.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
  if (!exchange || exchange(&mode) != CUDA_SUCCESS) return;
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) exchange(&mode);
}

std::string cuda_build() {
  return concat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, ", for ",
                HOTROWS_CUDA_ARCHITECTURES);
}

}  // namespace hotrows
