#pragma once

#include "core/searcher.h"
#include "cuda/runtime.h"

namespace hotrows::cuda {

// Also loads its kernels.
std::unique_ptr<Searcher> make_searcher(const Device& device);

}  // namespace hotrows::cuda
