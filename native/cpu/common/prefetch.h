#pragma once

#include <algorithm>
#include <cstddef>

#include "device/hash_index.h"

namespace hotrows::cpu {

// How many rows ahead to ask for: enough to cover a trip to memory.
inline constexpr unsigned kPrefetchDistance = 12;

// The hardware's own prefetcher takes over in a long row. Callers must be inlined too: GCC
// takes a function that only prefetches for one with no effect, and drops the call.
[[gnu::always_inline]] inline void prefetch(const void* row, size_t bytes) {
  for (size_t at = 0; at < std::min<size_t>(bytes, 512); at += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + at);
  }
}

[[gnu::always_inline]] inline void prefetch_cell(const IndexView& index, int64_t key) {
  __builtin_prefetch(index.cells + index.home(key));
}

}  // namespace hotrows::cpu
