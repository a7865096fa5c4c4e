// This file replaces the rest of cuda/ in a build without CUDA.
#include "base/errors.h"
#include "dense/device.h"
#include "device/backend.h"

namespace hotrows {
namespace {

[[noreturn]] void reject() {
  throw Unavailable(
      "hotrows was built without CUDA; to use a GPU, install it again where nvidia-smi lists one");
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int) { reject(); }

std::unique_ptr<dense::Device> dense::make_cuda_device(int, const Libraries&, MemoryBudget*) {
  reject();
}

std::string cuda_build() { return ""; }

void ignore_other_threads_captures() {}

}  // namespace hotrows
