// This header maps ids to rows for reads and to slots for writes, on both backends.
#pragma once

#include "device/cache_view.h"
#include "device/hash_index.h"

namespace hotrows {

// These values replace a row's address if its id is skipped, or if its initial row must be
// computed.
inline constexpr uintptr_t kSkipped = 0, kInitialRow = 1;

// An `IdOutcome` records what happened to one id. `IdCounters` adds outcomes up.
struct IdOutcome {
  bool found = false, absent = false, hit = false, miss = false, new_entry = false;
};

HOTROWS_HOST_DEVICE void count_outcome(const IdOutcome& outcome, uint32_t position,
                                       IdCounters& counters) {
  if (outcome.absent && !counters.absent++) counters.first_absent = position;
  counters.hits += outcome.hit;
  counters.misses += outcome.miss;
  counters.new_entries += outcome.new_entry;
}

// A `RowLocator` finds the address of an id's row for a read, through the index and the cache.
struct RowLocator {
  RowsView rows;
  IndexView index;
  CacheView cache;
  uintptr_t absent_row;
  bool on_host;

  HOTROWS_HOST_DEVICE uintptr_t locate(const Selection& selection, int64_t key,
                                       IdOutcome& outcome) const {
    const int64_t slot = index.cells ? index.find(key) : rows.has(key) ? key : kNoSlot;
    outcome.found = slot != kNoSlot;
    if (selection.is_padding(key)) return kSkipped;
    if (!outcome.found) {
      outcome.absent = true;
      if (selection.fault) store_relaxed(*selection.fault, 1);
      return absent_row;
    }
    const std::byte* line = cache.lines ? cache.read(slot, outcome.new_entry) : nullptr;
    outcome.hit = line;
    outcome.miss = on_host && !line;
    return reinterpret_cast<uintptr_t>(line ? line : rows.at(slot));
  }
};

// A `SlotAssigner` finds the slots of a write's keys without changing the keyed table. Each
// distinct new key gets a provisional slot, numbered from `first_new`, which stands in for its real
// slot until the step is applied.
struct SlotAssigner {
  IndexView index;
  uintptr_t* seen;  // A hash table of pointers to the new keys. It must start zeroed.
  uint64_t seen_count;
  uint64_t first_new;

  static uint64_t seen_count_for(uint32_t ids) { return uint64_t{2} * ids; }

  // Returns the id's real or provisional slot, or kNoSlot if the id is skipped.
  HOTROWS_HOST_DEVICE int64_t assign(const Selection& selection, const int64_t* id, bool adds,
                                     IdOutcome& outcome) const {
    const int64_t key = *id;
    if (selection.is_padding(key)) return kNoSlot;
    if (const int64_t slot = index.find(key); slot != kNoSlot) return slot;
    outcome.absent = true;
    if (selection.fault) *selection.fault = 1;
    if (!adds) return kNoSlot;
    for (uint64_t at = scale_hash(index.hash(key), seen_count);;
         at = at + 1 == seen_count ? 0 : at + 1) {
      // Reading first spares most threads the atomic when a key is repeated often.
      uintptr_t other = seen[at];
      if (!other) other = store_if_zero(seen + at, reinterpret_cast<uintptr_t>(id));
      outcome.new_entry = !other;
      if (!other || *reinterpret_cast<const int64_t*>(other) == key) return first_new + at;
    }
  }
};

// Returns the selection with its ids replaced by `slots`, in which padding and faults have already
// been handled.
inline Selection with_slots(Selection selection, const int64_t* slots) {
  selection.slots = slots;
  selection.fault = nullptr;
  selection.padding = kNoSlot;
  selection.has_padding = false;
  return selection;
}

}  // namespace hotrows
