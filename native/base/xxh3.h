// This header declares the 64-bit, unseeded XXH3 hash. The hash determines a string key's initial
// row and its shard, so it is part of the disk format. It is implemented from the specification,
// for inputs of at most one block, to avoid a dependency.
#pragma once

#include <cstdint>
#include <string_view>

namespace hotrows {

inline constexpr size_t kLongestHashed = 1024;

uint64_t xxh3(std::string_view bytes);

}  // namespace hotrows
