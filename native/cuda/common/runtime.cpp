#include "cuda/common/runtime.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/format.h"
#include "cuda/common/scratch_pool.h"
#include "device/backend.h"
#include "memory/host_memory.h"

namespace hotrows::cuda {
namespace {

void require_gpu(int ordinal) {
  if (!driver().cuCtxGetCurrent) {
    throw Unavailable(
        "there is no NVIDIA driver (libcuda.so.1 was not found); install one, or in a "
        "container pass the GPU through");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    throw Unavailable(concat("the NVIDIA driver is too old for this CUDA ", CUDART_VERSION / 1000,
                             " build; update it, or build hotrows with an older toolkit"));
  }
  if (status != cudaSuccess) {
    throw Unavailable(concat("no GPU is visible (", cudaGetErrorString(status),
                             "); check nvidia-smi and CUDA_VISIBLE_DEVICES"));
  }
  if (ordinal >= count) {
    throw Unavailable(concat("there is no GPU cuda:", ordinal, "; the last is cuda:", count - 1));
  }
}

}  // namespace

void copy_async(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  const auto rest_of_chunk = [](const void* array, size_t at) {
    return kHostChunk - (reinterpret_cast<uintptr_t>(array) + at) % kHostChunk;
  };
  for (size_t at = 0, size; at < bytes; at += size) {
    size = std::min({bytes - at, rest_of_chunk(to, at), rest_of_chunk(from, at)});
    check(
        cudaMemcpyAsync(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
                        size, cudaMemcpyDefault, stream),
        "copying memory");
  }
}

OutOfMemory no_scratch_error(size_t bytes, const char* call, const char* items) {
  return OutOfMemory(concat("the GPU has no room for the ", format_bytes(bytes), " that this ",
                            call, " needs while it runs; send fewer ", items,
                            " at a time, or drop a table"));
}

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

Device::Device(int ordinal, MemoryBudget& budget) : ordinal_(ordinal) {
  require_gpu(ordinal);
  CUcontext previous = nullptr;
  driver().cuCtxGetCurrent(&previous);
  check(cudaSetDevice(ordinal), "opening the GPU");
  driver().cuCtxGetCurrent(&context_);
  driver().cuCtxSetCurrent(previous);

  const Scope scope(*this);
  check(cudaGetDeviceProperties(&properties_, ordinal), "describing the GPU");
  pool_ = std::make_unique<ScratchPool>(ordinal, budget);
}

Device::~Device() = default;

Device::Scope::Scope(const Device& device) {
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  driver().cuCtxGetCurrent(&previous_);
  switched_ = previous_ != device.context_;
  if (switched_) driver().cuCtxSetCurrent(device.context_);
  // There is nothing to restore, because a thread with no context would get this one anyway on its
  // first CUDA call.
  if (!previous_ && device.ordinal_ == 0) switched_ = false;
}

Device::Scope::~Scope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

void Device::load_first_kernels(void (*load)()) const try {
  load();
} catch (const DeviceError& error) {
  const int architecture = properties_.major * 10 + properties_.minor;
  throw Unavailable(
      concat("this build (", cuda_build(), ") cannot run on ", properties_.name, ", which is sm_",
             architecture, " (", error.what(),
             "); install hotrows again with HOTROWS_CUDA_ARCHITECTURES=", architecture));
}

OwnedStream Device::make_stream(Priority priority) const {
  cudaStream_t stream;
  // In CUDA, higher priorities are more negative, and are clamped to the GPU's range.
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -static_cast<int>(priority)),
        "making a stream");
  return OwnedStream(stream);
}

Memory Device::scratch(size_t bytes, cudaStream_t stream) const {
  return pool_->take(bytes, stream);
}

void Device::release_scratch() const {
  const Scope scope(*this);
  ScratchPool::trim_all(ordinal_);
}

DeviceMemory Device::memory() const {
  const Scope scope(*this);
  pool_->sync_budget();
  DeviceMemory memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "reading the GPU's memory");
  return memory;
}

bool Device::has_room(size_t bytes) const {
  const Scope scope(*this);
  const auto fits = [&] { return bytes + kHeadroom <= memory().free; };
  if (fits()) return true;
  ScratchPool::trim_all(ordinal_);
  return fits();
}

}  // namespace hotrows::cuda
