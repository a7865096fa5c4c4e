#include "cuda/stream.h"

#include "cuda/apply.h"
#include "cuda/read.h"

namespace hotrows::cuda {
namespace {

class CudaStream final : public Stream {
 public:
  CudaStream(const Device& device, bool urgent)
      : device_(device),
        stream_(device.make_stream(urgent)),
        started_(device.make_event()),
        finished_(device.make_event()) {}

  void read(std::span<Job* const> jobs) override {
    timed([&] { cuda::read(jobs, device_, stream_.get()); });
  }

  void prepare(std::span<Job* const> jobs) override {
    timed([&] { prepared_ = cuda::prepare(jobs, device_, stream_.get()); });
  }

  void apply(std::span<const Wave> waves) override {
    const Device::Scope scope(device_);
    timed([&] { cuda::apply(waves, prepared_, stream_.get()); });
    prepared_ = {};
  }

  bool done() override {
    const Device::Scope scope(device_);
    const cudaError_t status = cudaEventQuery(finished_.get());
    if (status == cudaErrorNotReady) return false;
    check(status, "running a batch");
    return true;
  }

  double seconds() override {
    const Device::Scope scope(device_);
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, started_.get(), finished_.get()), "timing a batch");
    return milliseconds / 1e3;
  }

 private:
  template <class Start>
  void timed(Start start) {
    const Device::Scope scope(device_);
    check(cudaEventRecord(started_.get(), stream_.get()), "starting a batch");
    start();
    check(cudaEventRecord(finished_.get(), stream_.get()), "ending a batch");
  }

  const Device& device_;
  OwnedStream stream_;
  OwnedEvent started_, finished_;
  Prepared prepared_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(const Device& device, bool urgent) {
  const Device::Scope scope(device);
  return std::make_unique<CudaStream>(device, urgent);
}

}  // namespace hotrows::cuda
