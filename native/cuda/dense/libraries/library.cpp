#include "cuda/dense/libraries/library.h"

#include <dlfcn.h>

#include "base/format.h"

namespace hotrows::dense::gpu {

Library::Library(const std::string& file) : handle_(dlopen(file.c_str(), RTLD_NOW)) {
  if (!handle_) throw LibraryError(dlerror());
}

void* Library::symbol(const char* name) const {
  if (void* found = dlsym(handle_, name)) return found;
  throw LibraryError(concat("it has no ", name));
}

void Library::reject(const char* function, int status) {
  throw LibraryError(concat(function, " gave status ", status));
}

Memory align(View& input, OpQueue& queue) {
  if (alignment_of(input.data, kBestAlignment) == kBestAlignment) return nullptr;
  Memory copy = queue.allocate(input.bytes());
  check(cudaMemcpyAsync(copy.get(), input.data, input.bytes(), cudaMemcpyDeviceToDevice,
                        queue.stream()),
        "aligning an array");
  input.data = copy.get();
  return copy;
}

}  // namespace hotrows::dense::gpu
