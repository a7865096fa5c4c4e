// This file finds the cause of a fault that a kernel has reported.
#pragma once

#include "request/job.h"

namespace hotrows {

// Throws the error for a job whose `fault` flag a kernel has set. A kernel reports only that
// something is wrong. The host's checks then find the cause, so the message is the same wherever
// the data was.
[[noreturn]] void explain_fault(const Job& job, Backend& backend);

}  // namespace hotrows
