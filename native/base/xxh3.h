// XXH3, 64 bits, with no seed: it gives a string its initial row and its shard, so it is part of
// the format. Written from its specification for inputs of one block, which spares every build a
// dependency.
#pragma once

#include <cstdint>
#include <string_view>

namespace hotrows {

inline constexpr size_t kLongestHashed = 1024;

uint64_t xxh3(std::string_view bytes);

}  // namespace hotrows
