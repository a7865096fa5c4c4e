// Checked CUDA calls, and owners for what they create.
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
  cudaGetLastError();  // Or the next launch's check would report it again.
  throw DeviceError(std::string(doing) + ": " + cudaGetErrorString(status) + ", " +
                    cudaGetErrorName(status));
}

// As `check`, for an allocation, but returns false if there was no room. Under WSL2 the driver says
// "not ready" when Windows will not give it the memory.
inline bool had_room(cudaError_t status, const char* doing) {
  if (status == cudaErrorMemoryAllocation || status == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(status, doing);
  return true;
}

// The driver is loaded by hand, so that the module also imports where there is none. Null then.
void* driver_symbol(const char* name);
template <class Function>
Function driver_function(const char* name) {
  return reinterpret_cast<Function>(driver_symbol(name));
}

template <class Handle, cudaError_t (*destroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { destroy(handle); }
};
template <class Handle, cudaError_t (*destroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

class ScratchPool;

// Whose blocks the GPU starts first, from last to first.
enum class Priority { kBackground, kWrite, kRead };

// One GPU, through its primary context, which CuPy and torch share.
class Device {
 public:
  // Throws Unavailable, saying what is missing.
  Device(int ordinal, MemoryBudget& budget);
  ~Device();

  // Makes the device current for a scope. Callers' threads run our code, and may be using another.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    CUcontext previous_ = nullptr;
    bool switched_;
  };

  int ordinal() const { return ordinal_; }
  CUcontext context() const { return context_; }
  const cudaDeviceProp& properties() const { return properties_; }
  // Calls a function that loads kernels, and throws Unavailable if they are for other GPUs.
  void load_first_kernels(void (*load)()) const;
  OwnedStream make_stream(Priority priority) const;
  // From the ScratchPool. Null if there is no room.
  Memory scratch(size_t bytes, cudaStream_t stream) const;
  void release_scratch() const;
  ScratchPool& scratch_pool() const { return *pool_; }
  DeviceMemory memory() const;
  // Whether a table may take this much. Gives cached scratch back to the driver if that helps.
  bool has_room(size_t bytes) const;

 private:
  int ordinal_;
  CUcontext context_ = nullptr;
  cudaDeviceProp properties_;
  std::unique_ptr<ScratchPool> pool_;
};

}  // namespace hotrows::cuda
