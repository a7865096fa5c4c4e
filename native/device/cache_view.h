// The device's copies of a host table's most-read rows, shared by both backends.
//
// A slot may sit in any line of one set. Reads only count, and name the slots that have become
// worth a line; a refill moves those in while no read runs. Counts are hints: reads race for them.
#pragma once

#include "base/atomics.h"
#include "base/random.h"
#include "device/views.h"

namespace hotrows {

inline constexpr uint32_t kMostWays = 6;

// One sector of a GPU's memory.
struct alignas(32) CacheSet {
  uint32_t slots_plus_one[kMostWays];  // The slot plus one, or 0 if the line is free.
  uint8_t reads[kMostWays];
  uint8_t padding[2];
};

// All zeros is an empty cache.
struct CacheView {
  std::byte* lines = nullptr;  // Null if there is no cache.
  CacheSet* sets = nullptr;
  uint8_t* misses = nullptr;  // Reads of slots that have no line, several of which share a count.
  // Tenants to be. Sets share these places, so no two are for one set.
  uint32_t* wanted = nullptr;
  uint32_t set_count = 0, ways = 0, miss_count = 0, wanted_count = 0;
  uint32_t row_bytes = 0;

  // Any run of `set_count` slots takes each set once, so a cache as large as its table holds it
  // all.
  HOTROWS_HOST_DEVICE uint32_t set_of(uint32_t slot) const {
    const uint32_t rotation = static_cast<uint32_t>(mix(slot / set_count)) % set_count;
    return (slot % set_count + rotation) % set_count;
  }
  HOTROWS_HOST_DEVICE std::byte* line(uint32_t set, uint32_t way) const {
    return lines + (size_t{set} * ways + way) * row_bytes;
  }

  struct WayChoice {
    uint32_t way;  // The slot's own if it has one, and otherwise the one that is read least.
    uint8_t reads;
    bool hit;

    // By a margin, or rows that are about as hot would keep crossing the bus in turns.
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
    for (uint32_t way = 0; way < kMostWays; ++way) {
      const uint8_t reads = load_relaxed(seen.reads[way]);
      const bool hit = seen.slots_plus_one[way] == slot + 1;
      if (hit || (way < ways && !best.hit && reads < best.reads)) best = {way, reads, hit};
    }
    return best;
  }

  // The slot's line, or null.
  HOTROWS_HOST_DEVICE std::byte* find(uint32_t slot) const {
    const uint32_t set = set_of(slot);
    const WayChoice seen = choose_way(set, slot);
    return seen.hit ? line(set, seen.way) : nullptr;
  }

  // As `find`, and counts a read. Sets `wants` if the slot should now have a line.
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

  struct Move {
    std::byte* line;  // Null if there is nothing to move.
    uint32_t slot;
  };
  // Gives the slot at a place in `wanted` a line, which the caller must fill.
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

  // Halves a set's share of the counts, so that what was once hot can be displaced.
  HOTROWS_HOST_DEVICE void age(uint32_t set) const {
    for (uint32_t way = 0; way < kMostWays; ++way) sets[set].reads[way] /= 2;
    for (uint64_t at = set; at < miss_count; at += set_count) misses[at] /= 2;
  }
};

}  // namespace hotrows
