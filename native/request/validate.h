// This file declares validation, which turns a request from any transport into a job.
#pragma once

#include "base/errors.h"
#include "request/job.h"

namespace hotrows {

// `Misrouted` is the error for a request that has a key of another shard.
struct Misrouted : InvalidRequest {
  using InvalidRequest::InvalidRequest;
};

// A `ValidationContext` holds the tables, memory and limits that a request is validated against.
struct ValidationContext {
  // These are the tables of each op in turn. A null table is left out of the job.
  std::vector<std::shared_ptr<Table>> tables;
  // This is null if the sender limits its own requests, so that they need no queue slot.
  AdmissionControl* admission;
  Backend& backend;
  StagingPool& staging;
  size_t max_message_bytes;
};

// Validates a request and returns its job. Shapes and sizes are checked before any memory is
// allocated. The inputs are then copied and the copies are checked, so the sender cannot change a
// value after its check. The job points to none of the request's host memory unless the request is
// `staged`.
std::unique_ptr<Job> validate(Request request, const ValidationContext& context);

// Throws Conflict unless the table has the stamp that the sender expects. A stamp of 0 matches any
// table.
void check_stamp(const Table& table, uint64_t stamp);

// The parser throws these two errors as well.
[[noreturn]] void reject_op_count();
[[noreturn]] void reject_size(const char* what, double bytes, size_t limit);

}  // namespace hotrows
