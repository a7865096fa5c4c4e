// The first half of a write: its ids, grouped by row.
#pragma once

#include "request/job.h"

namespace hotrows::cpu {

struct Item {
  int64_t slot;
  uint32_t part, position;  // Which of its step's ops it is from, and where in that.
  Entry entry;
};

struct Prepared {
  std::vector<Item> items;  // By slot, and in request order within a slot.
  std::vector<Item> spare;
  std::vector<float> sums;  // A row for each level of the tree that gradients are summed in.
  // For a keyed table, as in Grouper.
  std::vector<int64_t> slots;
  std::vector<uintptr_t> seen;
  int64_t first_new;
};

// Allocates all that `prepare` and `apply` need.
Prepared reserve(const Step& step);
void prepare(const Step& step, Prepared& prepared);

}  // namespace hotrows::cpu
