// The one check that every request passes, whoever sent it.
#pragma once

#include "base/errors.h"
#include "request/job.h"

namespace hotrows {

struct Misrouted : InvalidRequest {
  using InvalidRequest::InvalidRequest;
};

struct ValidationContext {
  std::vector<std::shared_ptr<Table>> tables;  // Of each op.
  AdmissionControl* admission;                 // Null for work that its sender bounds.
  StagingPool& staging;
  size_t max_message_bytes;
};

// Checks shapes and limits before it allocates, then copies the inputs and checks the copies, which
// the sender can no longer change. The job refers to no host memory of the request's, unless that
// is `staged`.
std::unique_ptr<Job> validate(Request request, const ValidationContext& context);

// Throws the error of a job whose fault a kernel raised. Kernels say only that something is wrong;
// the host's checks then find out what, so both give the same message.
[[noreturn]] void explain_fault(const Job& job, Backend& backend);

// Throws Conflict unless the table is the one that the sender routed by. 0 suits any.
void check_stamp(const Table& table, uint64_t stamp);

// Refusals that the parser and the checker share.
[[noreturn]] void reject_op_count();
[[noreturn]] void reject_size(const char* what, double bytes, size_t limit);

}  // namespace hotrows
