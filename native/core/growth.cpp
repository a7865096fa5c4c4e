#include "core/growth.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"

namespace hotrows {

bool Growth::plan(std::span<Job* const> jobs) {
  demands_.clear();
  strings_.clear();
  for (Job* job : jobs) {
    if (job->failed()) continue;
    for (Step& step : job->steps) {
      step.new_keys = 0;
      for (const Op* op : step.parts) step.new_keys += op->tally().newcomers;
      if (step.table->settings().string_keys) strings_.push_back({job, &step});
      const bool updates = step.kind == OpKind::kUpdate;
      if (!step.new_keys && !step.table->lacks({.state = updates})) continue;
      auto at = std::ranges::find(demands_, step.table, &std::pair<Table*, Demand>::first);
      if (at == demands_.end()) at = demands_.insert(at, {step.table, {}});
      // Too many if two writes add one key, but a batch that does not fit is retried singly.
      at->second.new_keys += step.new_keys;
      at->second.state |= updates;
    }
  }
  std::erase_if(demands_, [](const auto& each) { return !each.first->lacks(each.second); });
  return !demands_.empty() || !strings_.empty();
}

void Growth::stage() try {
  for (Strings& strings : strings_) stage_texts(strings);
  try {
    stage_tables(/*roomy=*/true);
  } catch (const OutOfMemory&) {
    for (auto& [table, demand] : demands_) table->tidy();
    stage_tables(/*roomy=*/false);
  }
} catch (const std::bad_alloc&) {
  undo();
  throw OutOfMemory("the host has no memory for this write's keys; delete some, or drop a table");
} catch (const Error&) {
  undo();
  throw;
}

void Growth::stage_tables(bool roomy) {
  for (auto& [table, demand] : demands_) table->stage(demand, roomy);
}

void Growth::stage_texts(Strings& strings) {
  Table& table = *strings.step->table;
  strings.added.reserve(strings.step->new_keys + 1);
  for (const Op* op : strings.step->parts) {
    for (uint32_t i = 0; i < op->selection.count; ++i) {
      const int64_t key = op->keys[i];
      if (op->selection.is_padding(key)) continue;
      const std::string_view given = op->texts[i];
      if (const auto* held = table.texts().find(key); held && *held != given) {
        throw Conflict(text("table ", quote(table.name()), ": key ", quote(given), " at position ",
                            i, " has the same 64-bit hash as key ", quote(*held),
                            ", so the table cannot hold both; nothing was written"));
      } else if (!held && op->adds_keys()) {
        strings.added.push_back(key);
        table.texts().add(key, given);
      }
    }
  }
}

void Growth::undo() {
  for (auto& [table, demand] : demands_) table->tidy();
  for (const Strings& strings : strings_) {
    for (int64_t key : strings.added) strings.step->table->texts().erase(key);
  }
}

void Growth::commit() {
  for (auto& [table, demand] : demands_) table->commit();
}

void Growth::tidy() {
  for (auto& [table, demand] : demands_) table->tidy();
  for (const auto& [job, step, added] : strings_) {
    KeyTexts& texts = step->table->texts();
    if (job->failed()) {
      for (int64_t key : added) texts.erase(key);
    } else if (step->kind == OpKind::kDelete) {
      for (const Op* op : step->parts) {
        for (uint32_t i = 0; i < op->selection.count; ++i) texts.erase(op->keys[i]);
      }
    }
  }
}

}  // namespace hotrows
