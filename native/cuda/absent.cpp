// Stands in for this folder in a build without nvcc.
#include "core/backend.h"
#include "core/errors.h"

namespace hotrows {

std::unique_ptr<Backend> make_cuda_backend(int) {
  throw Unavailable(
      "hotrows was built without CUDA; put the CUDA toolkit's nvcc on PATH and install it again");
}

std::string cuda_build() { return ""; }

}  // namespace hotrows
