// Field numbers.
#pragma once

#include <cstdint>

namespace hotrows {

inline constexpr uint64_t kStringsField = 6, kScalarField = 7;

}  // namespace hotrows
