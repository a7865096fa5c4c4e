#include "cuda/common/region.h"

#include <mutex>
#include <thread>

#include "base/format.h"
#include "memory/host_memory.h"

namespace hotrows::cuda {
namespace {

bool was_granted(CUresult status) {
  if (status == CUDA_SUCCESS) return true;
  // Under WSL2 the driver says "not ready" when Windows will not give it the memory.
  if (status == CUDA_ERROR_OUT_OF_MEMORY || status == CUDA_ERROR_NOT_READY) return false;
  throw DeviceError(concat("mapping a table's memory: driver error ", status));
}

CUmemAllocationProp memory_of(const Device& device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.ordinal();
  return properties;
}

// A `DeviceRegion` is a `VirtualRegion` in the GPU's memory.
class DeviceRegion final : public VirtualRegion {
 public:
  static constexpr size_t kLargestChunk = size_t{64} << 20;

  DeviceRegion(const Device& device, CUdeviceptr address, size_t limit, size_t granularity)
      : VirtualRegion(reinterpret_cast<std::byte*>(address), limit, granularity, kLargestChunk),
        device_(device),
        address_(address) {}
  ~DeviceRegion() override {
    const Device::Scope scope(device_);
    driver().cuMemAddressFree(address_, limit);
  }

  bool has_room(size_t bytes) const override { return device_.has_room(bytes); }

  bool map(size_t at, size_t bytes) override {
    const Device::Scope scope(device_);
    const CUmemAllocationProp properties = memory_of(device_);
    CUmemGenericAllocationHandle handle;
    if (!was_granted(driver().cuMemCreate(&handle, bytes, &properties, 0))) return false;
    CUresult status = driver().cuMemMap(address_ + at, bytes, 0, handle, 0);
    driver().cuMemRelease(handle);  // The mapping keeps the memory alive.
    if (!was_granted(status)) return false;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status = driver().cuMemSetAccess(address_ + at, bytes, &access, 1);
    if (status != CUDA_SUCCESS) unmap(at, bytes);
    return was_granted(status);
  }

  void unmap(size_t at, size_t bytes) override {
    const Device::Scope scope(device_);
    driver().cuMemUnmap(address_ + at, bytes);
  }

 private:
  const Device& device_;
  const CUdeviceptr address_;
};

// Makes a call that pins or unpins memory. The driver blocks all other calls meanwhile, and its
// lock is not fair. So these calls are made one at a time, with a pause for the others after each.
template <class Call>
cudaError_t taking_turns(Call call) {
  constexpr std::chrono::microseconds kPause(100);
  static std::mutex mutex;
  static std::chrono::steady_clock::time_point resume_at;
  std::lock_guard lock(mutex);
  std::this_thread::sleep_until(resume_at);
  const cudaError_t status = call();
  resume_at = std::chrono::steady_clock::now() + kPause;
  return status;
}

// A `PinnedRegion` is a `VirtualRegion` in host memory, which pins each chunk so that the GPU can
// read it.
class PinnedRegion final : public VirtualRegion {
 public:
  PinnedRegion(const Device& device, std::unique_ptr<VirtualRegion> pages)
      : VirtualRegion(pages->start, pages->limit, pages->granularity, pages->largest_chunk),
        device_(device),
        pages_(std::move(pages)) {}

  bool has_room(size_t bytes) const override { return pages_->has_room(bytes); }

  bool map(size_t at, size_t bytes) override {
    if (!pages_->map(at, bytes)) return false;
    const Device::Scope scope(device_);
    // Any error counts as a lack of memory, because the error for a limit on pinned memory varies
    // by driver and system.
    const auto pin = [&] { return cudaHostRegister(start + at, bytes, cudaHostRegisterMapped); };
    if (taking_turns(pin) == cudaSuccess) return true;
    cudaGetLastError();
    pages_->unmap(at, bytes);
    return false;
  }

  void unmap(size_t at, size_t bytes) override {
    const Device::Scope scope(device_);
    taking_turns([&] { return cudaHostUnregister(start + at); });
    pages_->unmap(at, bytes);
  }

 private:
  const Device& device_;
  const std::unique_ptr<VirtualRegion> pages_;
};

}  // namespace

std::unique_ptr<VirtualRegion> reserve(const Device& device, Placement placement,
                                       std::optional<size_t> bytes) {
  if (placement == Placement::kHost) {
    // Without this feature, each chunk would have an unrelated address on the GPU.
    if (!device.properties().canUseHostPointerForRegisteredMem) return nullptr;
    auto pages = PageRegion::reserve(bytes);
    return pages ? std::make_unique<PinnedRegion>(device, std::move(pages)) : nullptr;
  }
  const Device::Scope scope(device);
  const CUmemAllocationProp properties = memory_of(device);
  size_t granularity;
  if (driver().cuMemGetAllocationGranularity(&granularity, &properties,
                                             CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)) {
    return nullptr;
  }
  const size_t limit = round_up(bytes.value_or(device.properties().totalGlobalMem), granularity);
  CUdeviceptr address;
  if (driver().cuMemAddressReserve(&address, limit, granularity, 0, 0)) return nullptr;
  return std::make_unique<DeviceRegion>(device, address, limit, granularity);
}

}  // namespace hotrows::cuda
