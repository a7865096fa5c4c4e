// This header declares the CUDA backend's `Stream`.
#pragma once

#include "cuda/common/runtime.h"
#include "device/backend.h"

namespace hotrows::cuda {

std::unique_ptr<Stream> make_stream(const Device& device, bool writes);

}  // namespace hotrows::cuda
