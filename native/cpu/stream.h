// This header declares the CPU backend's `Stream`.
#pragma once

#include "device/backend.h"

namespace hotrows::cpu {

std::unique_ptr<Stream> make_stream();

}  // namespace hotrows::cpu
