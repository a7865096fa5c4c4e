#pragma once

#include "device/searcher.h"

namespace hotrows::cpu {

std::unique_ptr<Searcher> make_searcher();

}  // namespace hotrows::cpu
