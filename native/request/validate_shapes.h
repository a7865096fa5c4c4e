// This file validates the dtypes, shapes and options of an op or an array, without reading its
// values. Each check throws an InvalidRequest that names the first problem.
#pragma once

#include "request/job.h"

namespace hotrows {

// Checks an op without reading its arrays' values, and returns an Op whose pointers are not yet
// set. It also normalises each tensor of the request, so that it has a dtype, a shape, and `data`
// of the matching size. For a Features op, `table` is any of its tables, and the Op has the ids of
// all of them.
Op validate_shapes(OpRequest& request, std::shared_ptr<Table> table);

// Checks that a table can take the op's kind of keys, and its kind of write.
void check_table_suits(const OpRequest& request, const Table& table);

// Validates and normalises an input array of a dense op, a model or a search in the same way.
void check_array(Tensor& tensor, const char* what);

}  // namespace hotrows
