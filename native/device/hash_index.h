// This header defines the hash index from keys to slots, for both backends.
//
// The index uses linear probing. Each cell counts the keys that probed past it, so a search stops
// at the first cell whose count is zero, and a delete needs no tombstone. No key value is reserved.
// Inserts may run concurrently with other inserts, and erases with other erases, but neither may
// overlap any other operation.
#pragma once

#include "base/atomics.h"
#include "base/random.h"

namespace hotrows {

inline constexpr int64_t kNoSlot = -1;
inline constexpr uint64_t kMaxKeys = UINT32_MAX - 1;  // Slots are 32-bit in cells and caches.

// An `IndexCell` is one entry of the hash index. `passed` counts the keys that probed past it.
struct alignas(16) IndexCell {
  int64_t key;
  uint32_t slot_plus_one;  // The slot plus one, or 0 if the cell is free.
  uint32_t passed;
};

// Scales a hash to [0, count).
HOTROWS_HOST_DEVICE uint64_t scale_hash(uint64_t hash, uint64_t count) {
#ifdef __CUDA_ARCH__
  return __umul64hi(hash, count);
#else
  return static_cast<unsigned __int128>(hash) * count >> 64;
#endif
}

// An `IndexView` points to an index's arrays, and owns nothing. Zeroed arrays are an empty index.
struct IndexView {
  IndexCell* cells = nullptr;  // Null in a dense table.
  // A stack of the free slots, which occupies the positions from `*size` on in the order of their
  // use. Each entry is its slot minus its position, so that a zeroed array lists every slot in
  // order.
  uint32_t* free_slots = nullptr;
  uint32_t* size = nullptr;
  uint64_t cell_count = 0;
  uint64_t salt = 0;  // The salt is random, so that no fixed set of keys collides in every table.

  HOTROWS_HOST_DEVICE uint64_t hash(int64_t key) const { return mix(key ^ salt); }
  HOTROWS_HOST_DEVICE uint64_t home(int64_t key) const { return scale_hash(hash(key), cell_count); }
  HOTROWS_HOST_DEVICE uint64_t after(uint64_t at) const {
    return at + 1 == cell_count ? 0 : at + 1;
  }

  HOTROWS_HOST_DEVICE int64_t find(int64_t key) const {
    uint64_t at = home(key);
    // The loop is bounded, because in a small index that has seen many deletes every cell may have
    // a nonzero count.
    for (uint64_t left = cell_count; left; --left, at = after(at)) {
#ifdef __CUDA_ARCH__
      const auto cell = bit_cast<IndexCell>(__ldcg(reinterpret_cast<const uint4*>(cells + at)));
#else
      const IndexCell cell = cells[at];
#endif
      if (cell.slot_plus_one && cell.key == key) return cell.slot_plus_one - 1;
      if (!cell.passed) break;
    }
    return kNoSlot;
  }

  // Stores a key, which must be absent, with the given slot.
  HOTROWS_HOST_DEVICE void insert_cell(int64_t key, uint32_t slot_plus_one) const {
    uint64_t at = home(key);
    for (; store_if_zero(&cells[at].slot_plus_one, slot_plus_one); at = after(at))
      fetch_add(&cells[at].passed, 1);
    cells[at].key = key;
  }

  // Inserts a key, which must be absent, and returns the free slot that it was given.
  HOTROWS_HOST_DEVICE int64_t insert(int64_t key) const {
    const uint32_t position = fetch_add(size, 1), slot = free_slots[position] + position;
    insert_cell(key, slot + 1);
    return slot;
  }

  // Removes a key, which must be present with this slot, and frees the slot.
  HOTROWS_HOST_DEVICE void erase(int64_t key, uint32_t slot) const {
    uint64_t at = home(key);
    for (; cells[at].slot_plus_one != slot + 1; at = after(at)) fetch_add(&cells[at].passed, -1u);
    cells[at].slot_plus_one = 0;
    const uint32_t position = fetch_add(size, -1u) - 1;
    free_slots[position] = slot - position;
  }
};

}  // namespace hotrows
