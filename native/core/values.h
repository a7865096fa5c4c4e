// Checks of an op's values, in host memory. Each throws InvalidRequest, naming the first bad one.
#pragma once

#include "core/job.h"

namespace hotrows {

// Widens integers of any dtype.
void copy_integers(const Tensor& from, int64_t* to);
// Writes the offsets of an op that has lengths or offsets.
void copy_offsets(const OpRequest& request, const Selection& selection, uint32_t* offsets);

void check_ids(const Op& op, const int64_t* ids);
void check_values(const Op& op, const void* values);
void check_weights(const Op& op, const float* weights);

}  // namespace hotrows
