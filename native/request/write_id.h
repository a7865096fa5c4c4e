// What is kept of a write and its id, to recognise the write if it is sent again.
#pragma once

#include <optional>

#include "request/request.h"

namespace hotrows {

// The values are part of the format.
enum class WriteIdKind : uint8_t {
  kFormat1,    // Format 1 stored it, without saying who had made it up.
  kGenerated,  // The SDK made it up for one write, so the values need no comparison.
  kNamed,      // A caller chose it, and may have chosen it for another write too.
  // A reshard brought it over, but cannot compare it, or found it on only some of the old shards.
  kUncertain,
};

struct WriteId {
  // 96 bits of hashes of the id.
  uint64_t hash;
  uint32_t extra_hash;
  WriteIdKind kind;
  // Digests of the ops' kinds, tables and sizes, and of their ids in any order. The second is 0 if
  // some ids are on the device.
  uint16_t structure, keys;
  uint64_t contents;  // As from `digest_of_contents`, if the id is named.
  std::optional<Retry> retry;
  Clock::time_point arrived;

  // None if the request has no id. Throws InvalidRequest.
  static std::optional<WriteId> of(const Request& request);
  bool same(const WriteId& other) const {
    return hash == other.hash && extra_hash == other.extra_hash;
  }
};

// Of a write's tables, the one that was made last. It lacks any write up to version `created_at`.
struct NewestTable {
  uint64_t created_at = 0;
  size_t op = 0;
  std::string_view name;  // It points into the request.
};

// Returns a digest of a write's ops, in order, with all their ids, values and options. It does not
// depend on how the numbers are encoded. It is part of the format, and is never 0.
uint64_t digest_of_contents(const Request& request);

}  // namespace hotrows
