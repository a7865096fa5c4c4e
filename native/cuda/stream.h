#pragma once

#include "core/backend.h"
#include "cuda/runtime.h"

namespace hotrows::cuda {

std::unique_ptr<Stream> make_stream(const Device& device, bool writes);

}  // namespace hotrows::cuda
