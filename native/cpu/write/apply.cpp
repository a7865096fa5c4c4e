// This file applies prepared writes on the CPU, changing each row once for each step. It also
// refills caches.
#include "cpu/write/write.h"

#include <cfenv>

#include "cpu/common/prefetch.h"

namespace hotrows::cpu {
namespace {

int64_t key_of(const Step& step, const Item& item) {
  return step.parts[item.part]->keys[item.position];
}

int64_t seed_of(const Step& step, const Item& item) {
  return step.parts[item.part]->seeds()[item.position];
}

// Returns the slot of a key that the table lacked when the batch was prepared. If the key is still
// absent, this inserts it and initialises the slot.
int64_t find_or_insert(const Step& step, const Item& item) {
  const Table& table = *step.table;
  int64_t slot = table.index().find(key_of(step, item));
  if (slot != kNoSlot) return slot;  // An earlier step of the batch added it.
  slot = table.index().insert(key_of(step, item));
  if (step.kind == OpKind::kUpdate)
    start_row(table.rows(), table.settings().init, slot, seed_of(step, item));
  if (const StateView state = table.state(); state.data) {
    std::fill_n(state.at(slot), state.per_slot, state.initial);
  }
  return slot;
}

}  // namespace

void apply(const Step& step, Prepared& prepared) {
  const RowsView rows = step.table->rows();
  const StateView state = step.kind == OpKind::kUpdate ? step.table->state() : StateView{};
  const IndexView index = step.table->index();
  const CacheView cache = step.table->cache();
  const std::span<const Item> items = prepared.items;
  const auto is_new = [&](const Item& item) { return item.slot >= prepared.first_new; };
  std::feclearexcept(FE_OVERFLOW);
  for (size_t begin = 0, end; begin < items.size(); begin = end) {
    const Item& item = items[begin];
    for (end = begin + 1; end < items.size() && items[end].slot == item.slot;) ++end;
    if (end + kPrefetchDistance < items.size()) {
      const Item& next = items[end + kPrefetchDistance];
      prefetch(next.entry.values, rows.dim * size_of(next.entry.dtype));
      if (is_new(next) || step.kind == OpKind::kDelete) {
        prefetch_cell(index, key_of(step, next));
      } else {
        prefetch(rows.at(next.slot), rows.row_bytes());
        if (state.data) prefetch(state.at(next.slot), state.per_slot * sizeof(float));
      }
    }
    if (step.kind == OpKind::kDelete) {
      index.erase(key_of(step, item), item.slot);
      continue;
    }
    const int64_t slot = is_new(item) ? find_or_insert(step, item) : item.slot;
    if (step.kind == OpKind::kPut) {
      put_row(rows, slot, items[end - 1].entry);
    } else {
      update_row(rows, step.rule, slot, seed_of(step, item), state.at(slot),
                 items.subspan(begin, end - begin), prepared.sums.data());
    }
    if (std::byte* line = cache.lines ? cache.find(slot) : nullptr) {
      memcpy(line, rows.at(slot), cache.row_bytes);
    }
  }
  if (step.saturated) *step.saturated = std::fetestexcept(FE_OVERFLOW) != 0;
  if (step.resizes()) *step.size_after = *index.size;
}

void refill(const Refill& due) {
  const CacheView cache = due.table->cache();
  const RowsView rows = due.table->rows();
  for (uint32_t position = 0; position < cache.wanted_count; ++position) {
    const auto [line, slot] = cache.admit(position);
    if (line) memcpy(line, rows.at(slot), cache.row_bytes);
  }
  for (uint32_t set = 0; due.ages && set < cache.set_count; ++set) cache.age(set);
}

}  // namespace hotrows::cpu
