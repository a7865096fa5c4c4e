// This header defines which keys a server holds when tables are sharded. The rules are part of the
// disk format, and client/hotrows/_common/shard_rules.py routes by the same ones.
#pragma once

#include "base/random.h"

namespace hotrows {

// A `Shard` identifies one of `count` shards, and maps keys and ids to shards.
struct Shard {
  uint32_t index = 0, count = 1;

  bool is_one_of_several() const { return count > 1; }
  // Returns the shard that owns a keyed table's key, or a string's hash.
  uint32_t owner_of_key(int64_t key) const { return (mix(key) >> 32) * count >> 32; }

  // Returns this shard's share of a dense table's rows. Ids are assigned to shards round-robin.
  uint64_t rows_of(uint64_t num_rows) const { return (num_rows + count - 1 - index) / count; }
  HOTROWS_HOST_DEVICE int64_t id_at(int64_t slot) const {
    return static_cast<uint64_t>(slot) * count + index;
  }
  // Returns the slot of a dense table's id, or -1 if another shard owns the id.
  int64_t slot_of(uint64_t id) const {
    // Older processors take three times as long to divide 64 bits.
    const uint64_t slot = id >> 32 ? id / count : static_cast<uint32_t>(id) / count;
    return slot * count + index == id ? static_cast<int64_t>(slot) : -1;
  }
};

}  // namespace hotrows
