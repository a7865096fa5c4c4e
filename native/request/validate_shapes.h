// This file validates an op's dtypes, shapes and options, without reading the values in its arrays.
#pragma once

#include "request/job.h"

namespace hotrows {

// Returns an Op whose pointers are not yet set, or throws InvalidRequest. It also normalises each
// tensor of the request, so that it has a dtype, a shape, and `data` of the matching size.
Op validate_shapes(OpRequest& request, std::shared_ptr<Table> table);

// Validates and normalises an input array of a dense op, a model or a search in the same way.
void check_array(Tensor& tensor, const char* what);

}  // namespace hotrows
