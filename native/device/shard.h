// Which keys a server holds, when tables are split over several. client/hotrows/_shards/owners.py
// routes by the same rules, and they are part of the format.
#pragma once

#include "base/random.h"

namespace hotrows {

struct Shard {
  uint32_t index = 0, count = 1;

  bool is_one_of_several() const { return count > 1; }
  // Of a keyed table's key, or of a string's hash.
  uint32_t owner_of_key(int64_t key) const { return (mix(key) >> 32) * count >> 32; }

  // A dense table's ids are dealt out in turn.
  uint64_t rows_of(uint64_t num_rows) const { return (num_rows + count - 1 - index) / count; }
  HOTROWS_HOST_DEVICE int64_t id_at(int64_t slot) const {
    return static_cast<uint64_t>(slot) * count + index;
  }
  // Negative if the id is another shard's.
  int64_t slot_of(uint64_t id) const {
    // Older processors take three times as long to divide 64 bits.
    const uint64_t slot = id >> 32 ? id / count : static_cast<uint32_t>(id) / count;
    return slot * count + index == id ? static_cast<int64_t>(slot) : -1;
  }
};

}  // namespace hotrows
