// The checks that a request passes only on a shard.
#pragma once

#include "base/errors.h"
#include "request/job.h"

namespace hotrows {

struct Misrouted : InvalidRequest {
  using InvalidRequest::InvalidRequest;
};

// Throws Conflict unless the table is the one that the sender routed by. 0 suits any.
void check_stamp(const Table& table, uint64_t stamp);

// Throws Misrouted for a key of another shard.
void check_key_ownership(const Op& op);

// The same for a dense table, whose ids have been checked for their range. It replaces them with
// slots, and so also the selection's padding.
void convert_ids_to_slots(Op& op, int64_t* ids);

}  // namespace hotrows
