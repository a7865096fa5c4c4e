// All the memory that a prepared batch of writes needs its tables to have: for the whole batch, or
// for none of it, so that applying never refuses.
#pragma once

#include "request/job.h"

namespace hotrows {

// Its calls come in this order. `stage` and `clean_up` are slow, and run beside reads.
class TableGrowth {
 public:
  // Returns whether there is anything to stage and to tidy.
  bool plan(std::span<Job* const> jobs);
  // Throws OutOfMemory, and then holds nothing.
  void stage();
  void commit();
  // After the batch has applied, or in place of `commit`.
  void clean_up();

 private:
  void stage_tables(bool overallocate);

  std::vector<std::pair<Table*, CapacityDemand>> demands_;
};

}  // namespace hotrows
