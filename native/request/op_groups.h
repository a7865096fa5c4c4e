// This file turns each op of a request into an `OpGroup`, which has an Op for each of its tables.
#pragma once

#include "base/format.h"
#include "request/validate.h"

namespace hotrows {

// An `OpContext` identifies an op in error messages.
struct OpContext {
  size_t index, ops;  // The op's index, and the number of ops in its request.

  // Runs a check, and adds the op's index and the table's name to any error that it throws. `table`
  // is null for a check that concerns all the tables of a Features op.
  template <class Check>
  void check(const Table* table, Check&& run) const {
    try {
      run();
    } catch (Error& error) {
      if (table) {
        error.prefix(concat("table ", quote(table->name()), ": "));
        error.fields.table = table->name();
      }
      if (ops > 1) error.prefix(concat("op ", index, table ? ", " : ": "));
      error.fields.op = index;
      throw;
    }
  }
};

// Validates the shapes of an op on `tables`, and appends its Ops and their group to the job. If all
// the tables are null, it appends nothing. The Ops' arrays are not set yet, except for the offsets
// of bags whose lengths are on the device.
void add_op_group(OpRequest& request, const OpContext& where,
                  std::span<const std::shared_ptr<Table>> tables, const ValidationContext& context,
                  Job& job);

// Throws unless all of a write's rows or gradients, which are in host memory, are in range.
void check_values(const OpGroup& group, const OpContext& where, const void* values);

[[noreturn]] void reject_no_tables();
// Throws the error for an array that a kernel found invalid, and the host then found valid.
[[noreturn]] void reject_changed_array();

template <class T>
std::vector<T> download(Backend& backend, const void* device, size_t count) {
  std::vector<T> copy(count);
  backend.copy(copy.data(), device, count * sizeof(T), Placement::kDevice);
  return copy;
}

}  // namespace hotrows
