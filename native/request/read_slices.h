// This file divides a long read into slices, each of which keeps the device busy only briefly.
#pragma once

#include "request/job.h"

namespace hotrows {

// Divides a validated read's long bags into segments, and decides whether it runs in slices.
void plan_read(Job& job, Backend& backend, StagingPool& staging);

// Appends the parts of the job's next slice, and advances its `progress`. A job that is not
// `sliced` has a single slice, with a part for each op.
void add_next_slice(Job& job, const DeviceCosts& costs, std::vector<ReadPart>& parts);

}  // namespace hotrows
