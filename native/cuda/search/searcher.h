// This header declares the CUDA backend's `Searcher`.
#pragma once

#include "cuda/common/runtime.h"
#include "device/searcher.h"

namespace hotrows::cuda {

// Creates the searcher and loads its kernels.
std::unique_ptr<Searcher> make_searcher(const Device& device);

}  // namespace hotrows::cuda
