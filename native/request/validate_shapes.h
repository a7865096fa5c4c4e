// Checks of an op's dtypes, shapes and options, which read none of its values.
#pragma once

#include "request/job.h"

namespace hotrows {

// Returns the op without its pointers, or throws InvalidRequest. Afterwards each tensor of the
// request has a dtype, a shape, and `data` of the matching size.
Op validate_shapes(OpRequest& request, std::shared_ptr<Table> table);

// Leaves the input of a dense op with a dtype, and with its shape's worth of values in `data`.
void check_array(Tensor& tensor, const char* what);

}  // namespace hotrows
