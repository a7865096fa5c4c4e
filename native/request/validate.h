// The one check that every request passes, whoever sent it.
#pragma once

#include "request/job.h"

namespace hotrows {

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

}  // namespace hotrows
