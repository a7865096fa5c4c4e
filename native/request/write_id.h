// This file computes the fingerprint of a write and its id, by which a duplicate is recognised.
#pragma once

#include <optional>

#include "request/request.h"

namespace hotrows {

// `WriteIdKind` says where a write id came from. The values are part of the disk format.
enum class WriteIdKind : uint8_t {
  kFormat1,  // The id was stored in disk format 1, which did not record who chose it.
  // The SDK generated the id for a single write, so the write's values need not be compared.
  kGenerated,
  kNamed,  // The caller chose the id, and may have used it for a different write as well.
  // A reshard carried the id over, but could not compare its write or found it on only some of the
  // old shards.
  kUncertain,
};

// A `WriteId` holds hashes of a write's id and digests of the write itself.
struct WriteId {
  // `hash` and `extra_hash` together are a 96-bit hash of the id.
  uint64_t hash;
  uint32_t extra_hash;
  WriteIdKind kind;
  // `structure` is a digest of the ops' kinds, tables and sizes. `keys` is a digest of their ids
  // that ignores order, and is 0 if some ids are on the device.
  uint16_t structure, keys;
  uint64_t contents;  // The result of `digest_of_contents`, for a named id only.
  std::optional<Retry> retry;
  Clock::time_point arrived;

  // Returns the request's WriteId, or nothing if it has no id. Throws InvalidRequest.
  static std::optional<WriteId> of(const Request& request);
  bool same(const WriteId& other) const {
    return hash == other.hash && extra_hash == other.extra_hash;
  }
};

// A `NewestTable` identifies the most recently created of a write's tables. Writes up to version
// `created_at` were not applied to that table, because it did not exist yet.
struct NewestTable {
  uint64_t created_at = 0;
  size_t op = 0;
  std::string_view name;  // This points into the request.
};

// Returns a digest of a write's ops in order, with all their ids, values and options. The digest
// does not depend on how the numbers are encoded and is never 0. It is part of the disk format.
uint64_t digest_of_contents(const Request& request);

}  // namespace hotrows
