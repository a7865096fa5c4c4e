// A job's inputs, copied from pinned host memory to the device.
#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

class Upload {
 public:
  // With no `copy`, kernels read the inputs where they are.
  Upload(const Job& job, std::byte* copy, cudaStream_t stream) : job_(job), copy_(copy) {
    if (!copy) return;
    check(cudaMemcpyAsync(copy, job.inputs.get(), job.input_bytes, cudaMemcpyHostToDevice, stream),
          "copying a request to the GPU");
  }

  // Where kernels should read an input.
  template <class T>
  const T* operator()(const T* input) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(input) - reinterpret_cast<uintptr_t>(job_.inputs.get());
    if (!copy_ || offset >= job_.input_bytes) return input;
    return reinterpret_cast<const T*>(copy_ + offset);
  }

  // The fault stays on the host, which reads it.
  Selection operator()(Selection selection) const {
    selection.slots = (*this)(selection.slots);
    selection.offsets = (*this)(selection.offsets);
    selection.weights = (*this)(selection.weights);
    return selection;
  }

 private:
  const Job& job_;
  std::byte* copy_;
};

}  // namespace hotrows::cuda
