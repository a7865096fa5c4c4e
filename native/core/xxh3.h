// XXH3, 64 bits, with no seed: the hash that turns a string into a key, and so part of the format.
// Written from its specification for inputs of one block, which spares every build a dependency.
#pragma once

#include <cstdint>
#include <string_view>

namespace hotrows {

inline constexpr size_t kLongestHashed = 1024;

uint64_t xxh3(std::string_view bytes);

}  // namespace hotrows
