#include "cuda/stream.h"

#include "cuda/apply.h"
#include "cuda/read.h"

namespace hotrows::cuda {
namespace {

class CudaStream final : public Stream {
 public:
  CudaStream(const Device& device, bool writes)
      : device_(device), stream_(device.make_stream(writes ? Priority::kWrite : Priority::kRead)) {}

  void read(std::span<Job* const> jobs) override {
    const Device::Scope scope(device_);
    cuda::read(jobs, device_, stream_.get());
  }

  void prepare(std::span<Job* const> jobs) override {
    const Device::Scope scope(device_);
    prepared_ = cuda::prepare(jobs, device_, stream_.get());
  }

  void apply(std::span<const Wave> waves) override {
    const Device::Scope scope(device_);
    cuda::apply(waves, prepared_, stream_.get());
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
  Prepared prepared_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(const Device& device, bool writes) {
  const Device::Scope scope(device);
  return std::make_unique<CudaStream>(device, writes);
}

}  // namespace hotrows::cuda
