// This header declares the CPU backend's `Searcher`.
#pragma once

#include "device/searcher.h"

namespace hotrows::cpu {

std::unique_ptr<Searcher> make_searcher();

}  // namespace hotrows::cpu
