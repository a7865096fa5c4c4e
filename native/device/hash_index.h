// The hash index from keys to slots, shared by both backends.
//
// Probing is linear. Each cell counts the keys that had to pass it, so a search stops at the first
// cell that none has passed, and a delete leaves no tombstone. No key is reserved. Inserts may run
// together, and so may erases, but neither beside anything else.
#pragma once

#include "base/atomics.h"
#include "base/random.h"

namespace hotrows {

inline constexpr int64_t kNoSlot = -1;
inline constexpr uint64_t kMaxKeys = UINT32_MAX - 1;  // Slots are 32-bit in cells and caches.

struct alignas(16) Cell {
  int64_t key;
  uint32_t tenant;  // The slot plus one, or 0 if the cell is free.
  uint32_t passed;
};

// Scales a hash to [0, count).
HOTROWS_SHARED uint64_t scale_hash(uint64_t hash, uint64_t count) {
#ifdef __CUDA_ARCH__
  return __umul64hi(hash, count);
#else
  return static_cast<unsigned __int128>(hash) * count >> 64;
#endif
}

// All zeros is an empty index.
struct IndexView {
  Cell* cells = nullptr;  // Null in a dense table.
  // From `*size` on, the free slots in the order of their use, each less its place here.
  uint32_t* spare = nullptr;
  uint32_t* size = nullptr;
  uint64_t cell_count = 0;
  uint64_t salt = 0;  // Random, so that no set of keys is slow in every table.

  HOTROWS_SHARED uint64_t hash(int64_t key) const { return mix(key ^ salt); }
  HOTROWS_SHARED uint64_t home(int64_t key) const { return scale_hash(hash(key), cell_count); }
  HOTROWS_SHARED uint64_t after(uint64_t at) const { return at + 1 == cell_count ? 0 : at + 1; }

  HOTROWS_SHARED int64_t find(int64_t key) const {
    uint64_t at = home(key);
    // In a small index that has seen many deletes, every cell may have been passed.
    for (uint64_t left = cell_count; left; --left, at = after(at)) {
#ifdef __CUDA_ARCH__
      const auto cell = same_bits<Cell>(__ldcg(reinterpret_cast<const uint4*>(cells + at)));
#else
      const Cell cell = cells[at];
#endif
      if (cell.tenant && cell.key == key) return cell.tenant - 1;
      if (!cell.passed) break;
    }
    return kNoSlot;
  }

  // For a key that is absent.
  HOTROWS_SHARED void place(int64_t key, uint32_t tenant) const {
    uint64_t at = home(key);
    for (; fill_if_zero(&cells[at].tenant, tenant); at = after(at)) fetch_add(&cells[at].passed, 1);
    cells[at].key = key;
  }

  // Gives an absent key a free slot, and returns it.
  HOTROWS_SHARED int64_t insert(int64_t key) const {
    const uint32_t turn = fetch_add(size, 1), slot = spare[turn] + turn;
    place(key, slot + 1);
    return slot;
  }

  // For a key that has this slot.
  HOTROWS_SHARED void erase(int64_t key, uint32_t slot) const {
    uint64_t at = home(key);
    for (; cells[at].tenant != slot + 1; at = after(at)) fetch_add(&cells[at].passed, -1u);
    cells[at].tenant = 0;
    const uint32_t turn = fetch_add(size, -1u) - 1;
    spare[turn] = slot - turn;
  }
};

}  // namespace hotrows
