// A copy of a whole table, on the host.
#pragma once

#include "core/job.h"

namespace hotrows {

struct TableCopy {
  uint64_t version = 0;
  Memory rows;  // By slot, as they are stored.
  size_t row_bytes = 0;
  // For each key of a keyed table, in no order. It has either keys or texts.
  std::vector<int64_t> keys;
  std::vector<uint32_t> slots;
  Texts texts;
};

// Writes must be held back meanwhile. Throws OutOfMemory or Timeout.
TableCopy copy_table(Table& table, Backend& backend, Clock::time_point deadline);
// Puts the texts in order, and their slots with them.
void sort_texts(TableCopy& copy);

}  // namespace hotrows
