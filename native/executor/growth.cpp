#include "executor/growth.h"

#include <algorithm>

#include "base/errors.h"

namespace hotrows {

bool TableGrowth::plan(std::span<Job* const> jobs) {
  demands_.clear();
  for (Job* job : jobs) {
    if (job->failed()) continue;
    for (Step& step : job->steps) {
      step.new_keys = 0;
      for (const Op* op : step.parts) step.new_keys += op->counters.new_entries;
      const bool updates = step.kind == OpKind::kUpdate;
      if (!step.new_keys && !step.table->lacks({.state = updates})) continue;
      auto at = std::ranges::find(demands_, step.table, &std::pair<Table*, CapacityDemand>::first);
      if (at == demands_.end()) at = demands_.insert(at, {step.table, {}});
      // This overcounts if two writes add the same key. That is harmless, because a batch that does
      // not fit is retried one write at a time.
      at->second.new_keys += step.new_keys;
      at->second.state |= updates;
    }
  }
  std::erase_if(demands_, [](const auto& each) { return !each.first->lacks(each.second); });
  return !demands_.empty();
}

void TableGrowth::stage(const Checkpoint& checkpoint) try {
  try {
    for (auto& [table, demand] : demands_) table->stage(demand, /*overallocate=*/true, checkpoint);
  } catch (const OutOfMemory&) {
    clean_up();
    for (auto& [table, demand] : demands_) table->stage(demand, /*overallocate=*/false, checkpoint);
  }
} catch (const std::bad_alloc&) {
  clean_up();
  throw OutOfMemory("the host has no memory for this write's keys",
                    {.advice = "delete some, or drop a table"});
} catch (const Error&) {
  clean_up();
  throw;
}

void TableGrowth::commit() {
  for (auto& [table, demand] : demands_) table->commit();
}

void TableGrowth::clean_up() {
  for (auto& [table, demand] : demands_) table->clean_up();
}

}  // namespace hotrows
