#include "cuda/stream.h"

#include "cuda/common/scratch_pool.h"
#include "cuda/read/read.h"
#include "cuda/write/write.h"

namespace hotrows::cuda {
namespace {

// A read stream keeps room for this many row addresses, so that a small read of a keyed table needs
// no allocation.
constexpr size_t kSpareAddresses = 1 << 16;

// A `CudaStream` runs batches of reads or of writes on one CUDA stream.
class CudaStream final : public Stream {
 public:
  CudaStream(const Device& device, bool writes)
      : device_(device), stream_(device.make_stream(writes ? Priority::kWrite : Priority::kRead)) {
    if (!writes) spare_ = device.scratch(kSpareAddresses * sizeof(int64_t), stream_.get());
    device.scratch_pool().add_stream(stream_.get());
  }
  ~CudaStream() override {
    const Device::Scope scope(device_);
    device_.scratch_pool().remove_stream(stream_.get());
    spare_.reset();
  }

  void read(std::span<Job* const> jobs) override {
    const Device::Scope scope(device_);
    const std::span spare(reinterpret_cast<int64_t*>(spare_.get()), spare_ ? kSpareAddresses : 0);
    cuda::read(jobs, spare, device_, stream_.get());
  }

  void prepare(std::span<Job* const> jobs) override {
    const Device::Scope scope(device_);
    prepared_ = cuda::prepare(jobs, device_, stream_.get());
  }

  void apply(std::span<const Wave> waves, std::span<const Refill> refills) override {
    const Device::Scope scope(device_);
    cuda::apply(waves, prepared_, stream_.get());
    cuda::refill(refills, stream_.get());
    prepared_ = {};
  }

  void abandon() override {
    const Device::Scope scope(device_);
    prepared_ = {};
  }

  bool done() override {
    const Device::Scope scope(device_);
    const cudaError_t status = cudaStreamQuery(stream_.get());
    if (status == cudaErrorNotReady) return false;
    check(status, "running a batch");
    return true;
  }

 private:
  const Device& device_;
  OwnedStream stream_;
  Memory spare_;
  Prepared prepared_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(const Device& device, bool writes) {
  const Device::Scope scope(device);
  return std::make_unique<CudaStream>(device, writes);
}

}  // namespace hotrows::cuda
