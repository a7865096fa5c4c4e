// This header defines the cache that keeps a host table's most-read rows on the device, for both
// backends.
//
// The cache is set-associative: a slot belongs to one set, and its row may be in any line (way) of
// that set. Reads never change the lines. They count accesses, and nominate slots that are read
// more often than their set's coldest line. A refill copies those rows in while no read runs. The
// counts are approximate, because concurrent reads may overwrite each other's increments.
#pragma once

#include "base/atomics.h"
#include "base/random.h"
#include "device/views.h"

namespace hotrows {

inline constexpr uint32_t kMaxWays = 6;

// A `CacheSet` records the slot and the read count of each line in a set. Its 32 bytes are one
// sector of a GPU's memory, so it is fetched in one transaction.
struct alignas(32) CacheSet {
  uint32_t slots_plus_one[kMaxWays];  // The slot plus one, or 0 if the line is free.
  uint8_t reads[kMaxWays];
  uint8_t padding[2];
};

// A `CacheView` points to a cache's arrays, and owns nothing. Zeroed arrays are an empty cache.
struct CacheView {
  std::byte* lines = nullptr;  // Null if there is no cache.
  CacheSet* sets = nullptr;
  uint8_t* misses = nullptr;  // Read counts of uncached slots. Several slots may share a count.
  // The slots (plus one) that are nominated for the next refill. Each set maps to one entry, which
  // it may share with other sets, so a refill never has two slots for one set.
  uint32_t* wanted = nullptr;
  uint32_t set_count = 0, ways = 0, miss_count = 0, wanted_count = 0;
  uint32_t row_bytes = 0;

  // Each aligned range of `set_count` slots uses every set once, so a cache as large as its table
  // holds all of it.
  HOTROWS_HOST_DEVICE uint32_t set_of(uint32_t slot) const {
    const uint32_t rotation = static_cast<uint32_t>(mix(slot / set_count)) % set_count;
    return (slot % set_count + rotation) % set_count;
  }
  HOTROWS_HOST_DEVICE std::byte* line(uint32_t set, uint32_t way) const {
    return lines + (size_t{set} * ways + way) * row_bytes;
  }

  // A `WayChoice` is the line of a set that holds a slot, or that the slot would replace.
  struct WayChoice {
    uint32_t way;  // The slot's own line on a hit, and otherwise the least-read line.
    uint8_t reads;
    bool hit;

    // Returns whether a slot with `other` reads should replace this line. It must win by a margin,
    // or rows that are about equally hot would keep evicting each other.
    HOTROWS_HOST_DEVICE bool yields_to(uint32_t other) const {
      return other > reads + reads / 4u + (reads > 0);
    }
  };
  HOTROWS_HOST_DEVICE WayChoice choose_way(uint32_t set, uint32_t slot) const {
#ifdef __CUDA_ARCH__
    CacheSet seen = sets[set];
#else
    CacheSet& seen = sets[set];
#endif
    WayChoice best{0, UINT8_MAX, false};
    for (uint32_t way = 0; way < kMaxWays; ++way) {
      const uint8_t reads = load_relaxed(seen.reads[way]);
      const bool hit = seen.slots_plus_one[way] == slot + 1;
      if (hit || (way < ways && !best.hit && reads < best.reads)) best = {way, reads, hit};
    }
    return best;
  }

  // Returns the slot's line, or null if the slot is not cached.
  HOTROWS_HOST_DEVICE std::byte* find(uint32_t slot) const {
    const uint32_t set = set_of(slot);
    const WayChoice seen = choose_way(set, slot);
    return seen.hit ? line(set, seen.way) : nullptr;
  }

  // Works like `find`, and also counts a read. It sets `wants_line` if it nominates the slot.
  HOTROWS_HOST_DEVICE const std::byte* read(uint32_t slot, bool& wants_line) const {
    const uint32_t set = set_of(slot);
    const WayChoice seen = choose_way(set, slot);
    if (seen.hit) {
      if (seen.reads < UINT8_MAX) store_relaxed(sets[set].reads[seen.way], seen.reads + 1);
      return line(set, seen.way);
    }
    uint8_t& count = misses[slot % miss_count];
    uint8_t reads = load_relaxed(count);
    if (reads < UINT8_MAX) store_relaxed(count, ++reads);
    wants_line = seen.yields_to(reads);
    if (wants_line) store_relaxed(wanted[set % wanted_count], slot + 1);
    return nullptr;
  }

  // A `Move` says which slot's row a refill must copy into which line.
  struct Move {
    std::byte* line;  // Null if there is nothing to move.
    uint32_t slot;
  };
  // Assigns a line to the slot at `wanted[position]`, if that slot still deserves one. The caller
  // must copy the row into the line.
  HOTROWS_HOST_DEVICE Move admit(uint32_t position) const {
    if (!wanted[position]) return {};
    const uint32_t slot = wanted[position] - 1, set = set_of(slot);
    wanted[position] = 0;
    const WayChoice seen = choose_way(set, slot);
    const uint8_t reads = misses[slot % miss_count];
    if (seen.hit || !seen.yields_to(reads)) return {};
    uint32_t& slot_plus_one = sets[set].slots_plus_one[seen.way];
    misses[slot % miss_count] = 0;
    if (slot_plus_one) misses[(slot_plus_one - 1) % miss_count] = seen.reads;
    slot_plus_one = slot + 1;
    sets[set].reads[seen.way] = reads;
    return {line(set, seen.way), slot};
  }

  // Halves a set's read counts and its share of the miss counts, so that rows that are not hot any
  // more can be replaced.
  HOTROWS_HOST_DEVICE void age(uint32_t set) const {
    for (uint32_t way = 0; way < kMaxWays; ++way) sets[set].reads[way] /= 2;
    for (uint64_t at = set; at < miss_count; at += set_count) misses[at] /= 2;
  }
};

}  // namespace hotrows
