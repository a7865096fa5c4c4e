// This header defines the CPU backend's software prefetching of rows and index cells.
#pragma once

#include <algorithm>
#include <cstddef>

#include "device/hash_index.h"

namespace hotrows::cpu {

// Rows are prefetched this many ids ahead, which is enough to hide the latency of memory.
inline constexpr unsigned kPrefetchDistance = 12;

// Prefetches the start of a row; the hardware prefetcher takes over in a long one. Callers must be
// inlined too, because GCC treats a function that only prefetches as having no effect, and drops
// the call.
[[gnu::always_inline]] inline void prefetch(const void* row, size_t bytes) {
  for (size_t at = 0; at < std::min<size_t>(bytes, 512); at += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + at);
  }
}

[[gnu::always_inline]] inline void prefetch_cell(const IndexView& index, int64_t key) {
  __builtin_prefetch(index.cells + index.home(key));
}

}  // namespace hotrows::cpu
