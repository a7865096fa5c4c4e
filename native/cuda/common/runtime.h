// This header defines error checks for CUDA calls, owners of CUDA's handles, and the class for one
// GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "base/errors.h"
#include "memory/budget.h"

namespace hotrows::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or the next launch's check would report it again.
  throw DeviceError(std::string(doing) + ": " + cudaGetErrorString(status) + ", " +
                    cudaGetErrorName(status));
}

// Works like `check` for an allocation, but returns false if there was no room. Under WSL2 the
// driver says "not ready" when Windows will not give it the memory.
inline bool had_room(cudaError_t status, const char* doing) {
  if (status == cudaErrorMemoryAllocation || status == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(status, doing);
  return true;
}

// Starts a copy in any direction. One of CUDA's copies may not span two chunks of host memory that
// were pinned separately, so this starts one for each chunk.
void copy_async(void* to, const void* from, size_t bytes, cudaStream_t stream);

// Returns the error for a read, write or search (`call`) that got no scratch memory. `items` is
// what the caller should send fewer of.
OutOfMemory no_scratch_error(size_t bytes, const char* call, const char* items);

// Returns a function of the driver, or null if there is no driver. The driver is loaded with
// dlopen, so that the module can also be imported on a machine without one.
void* driver_symbol(const char* name);
template <class Function>
Function driver_function(const char* name) {
  return reinterpret_cast<Function>(driver_symbol(name));
}

#define HOTROWS_DRIVER_CALL(name) decltype(&::name) name = driver_function<decltype(&::name)>(#name)

// `Driver` holds the driver's functions for switching contexts and for managing virtual memory.
struct Driver {
  // cudaSetDevice cannot replace these two, because setting a thread back to device 0 would create
  // a context on a GPU that nobody asked for.
  HOTROWS_DRIVER_CALL(cuCtxGetCurrent);
  HOTROWS_DRIVER_CALL(cuCtxSetCurrent);
  HOTROWS_DRIVER_CALL(cuThreadExchangeStreamCaptureMode);

  HOTROWS_DRIVER_CALL(cuMemGetAllocationGranularity);
  HOTROWS_DRIVER_CALL(cuMemAddressReserve);
  HOTROWS_DRIVER_CALL(cuMemAddressFree);
  HOTROWS_DRIVER_CALL(cuMemCreate);
  HOTROWS_DRIVER_CALL(cuMemRelease);
  HOTROWS_DRIVER_CALL(cuMemMap);
  HOTROWS_DRIVER_CALL(cuMemUnmap);
  HOTROWS_DRIVER_CALL(cuMemSetAccess);
};

#undef HOTROWS_DRIVER_CALL

inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

// `Destroy` is the deleter with which a unique_ptr owns a CUDA handle.
template <class Handle, cudaError_t (*destroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { destroy(handle); }
};
template <class Handle, cudaError_t (*destroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

class ScratchPool;

// A `Priority` is a stream's priority, listed from lowest to highest. The GPU starts the blocks of
// a higher priority first.
enum class Priority { kBackground, kLargeWrite, kUrgent };

// A `Device` represents one GPU. It uses the primary context, which it shares with CuPy and torch.
class Device {
 public:
  // Throws Unavailable, with a message that says what is missing.
  Device(int ordinal, MemoryBudget& budget);
  ~Device();

  // A `Scope` makes the device current on this thread, and restores the previous context at its
  // end. This code runs on callers' threads, which may be using another GPU. It also lets
  // the thread use CUDA while the process captures a CUDA graph, which our streams are no part of.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    CUcontext previous_ = nullptr;
    bool switched_;
    CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  int ordinal() const { return ordinal_; }
  CUcontext context() const { return context_; }
  const cudaDeviceProp& properties() const { return properties_; }
  // Calls a function that loads kernels, and throws Unavailable if they were built for other GPUs.
  void load_first_kernels(void (*load)()) const;
  OwnedStream make_stream(Priority priority) const;
  // Allocates from the `ScratchPool`, or returns null if there is no room.
  Memory scratch(size_t bytes, cudaStream_t stream) const;
  void release_scratch() const;
  ScratchPool& scratch_pool() const { return *pool_; }
  DeviceMemory memory() const;
  // Returns whether a table may take this much memory. If necessary, it first returns cached
  // scratch memory to the driver.
  bool has_room(size_t bytes) const;

 private:
  int ordinal_;
  CUcontext context_ = nullptr;
  cudaDeviceProp properties_;
  std::unique_ptr<ScratchPool> pool_;
};

}  // namespace hotrows::cuda
