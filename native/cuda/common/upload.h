// This header defines the copy of a job's inputs from pinned host memory to the GPU.
#pragma once

#include "cuda/common/runtime.h"
#include "request/job.h"

namespace hotrows::cuda {

// An `Upload` starts copying a job's inputs to the GPU, and translates pointers to the inputs into
// pointers to the copy.
class Upload {
 public:
  // If `copy` is null, nothing is copied, and kernels read the inputs from pinned memory.
  Upload(const Job& job, std::byte* copy, cudaStream_t stream) : job_(job), copy_(copy) {
    if (copy) copy_async(copy, job.inputs.get(), job.input_bytes, stream);
  }

  // Returns the address at which kernels should read an input.
  template <class T>
  const T* operator()(const T* input) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(input) - reinterpret_cast<uintptr_t>(job_.inputs.get());
    if (!copy_ || offset >= job_.input_bytes) return input;
    return reinterpret_cast<const T*>(copy_ + offset);
  }

  // Translates a selection's arrays. The fault flag stays in host memory, because the host reads
  // it.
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
