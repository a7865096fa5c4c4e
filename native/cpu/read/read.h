// This header declares the CPU backend's lookups and pools.
#pragma once

#include "request/job.h"

namespace hotrows::cpu {

// Runs a part of an op that has no segments.
void read(const ReadPart& part);
// A part of an op with segments runs in two stages. The first writes a row and a count for each
// segment, as `SegmentCombiner` describes them, and the second turns those into the bags' results.
void pool_segments(const ReadPart& part, float* rows, uint32_t* counts);
void combine_segments(const ReadPart& part, const float* rows, const uint32_t* counts);

}  // namespace hotrows::cpu
