// This file grows tables for a batch of writes before the batch is applied.
#pragma once

#include "request/job.h"

namespace hotrows {

// `TableGrowth` allocates all the table memory that a prepared batch of writes needs, or none of
// it, so that applying the batch cannot run out of memory. Call its methods in the order below.
// `stage` and `clean_up` are slow, and run on a background thread while reads continue.
class TableGrowth {
 public:
  // Works out how much each table must grow, and returns whether any must.
  bool plan(std::span<Job* const> jobs);
  // Allocates the memory without using it yet. Frees all of it before it throws.
  void stage(const Checkpoint& checkpoint);
  // Switches the tables to the new memory. No read may be running.
  void commit();
  // Frees the unused memory. Call it after the batch has applied, or instead of `commit`.
  void clean_up();

 private:
  std::vector<std::pair<Table*, CapacityDemand>> demands_;
};

}  // namespace hotrows
