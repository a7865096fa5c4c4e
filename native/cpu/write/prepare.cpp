// This file prepares a write on the CPU: it finds each id's slot and sorts the ids by slot, without
// changing the table.
#include "cpu/write/write.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/common/prefetch.h"

namespace hotrows::cpu {
namespace {

using Flag = std::atomic<bool>;

// Calls `visit` for each number below `count`, unless the write is withdrawn first.
template <class Visit>
void for_each_until(const Flag& withdrawn, uint32_t count, Visit visit) {
  constexpr uint32_t kBetweenChecks = 1 << 16;
  for (uint32_t first = 0; first < count && !withdrawn; first += kBetweenChecks) {
    for (uint32_t i = first, last = std::min(first + kBetweenChecks, count); i < last; ++i)
      visit(i);
  }
}

Selection assign_slots(const Op& op, Prepared& prepared, const Flag& withdrawn) {
  const SlotAssigner assigner{op.table->index(), prepared.seen.data(), prepared.seen.size(),
                              static_cast<uint64_t>(prepared.first_new)};
  const uint32_t count = op.selection.count;
  const bool adds = op.adds_keys();
  IdCounters counters;
  for_each_until(withdrawn, count, [&](uint32_t i) {
    if (i + kPrefetchDistance < count)
      prefetch_cell(assigner.index, op.keys[i + kPrefetchDistance]);
    IdOutcome outcome;
    prepared.slots[i] = assigner.assign(op.selection, op.keys + i, adds, outcome);
    count_outcome(outcome, i, counters);
  });
  if (count) op.block_counters[0] = counters;
  return with_slots(op.selection, prepared.slots.data());
}

void list_items(const Op& op, uint32_t part, const Selection& selection, const RowsView& rows,
                std::vector<Item>& items, const Flag& withdrawn) {
  const auto counts = [&](int64_t slot) { return selection.counts(rows, slot); };
  const size_t width = op.values ? size_of(op.dtype) : 0;
  const size_t first = op.first_element() * width, stride = op.stride() * width;
  for (uint32_t bag = 0; bag < selection.bags && !withdrawn; ++bag) {
    const uint32_t begin = selection.begin(bag), end = selection.begin(bag + 1);
    const uint32_t counted = std::count_if(selection.slots + begin, selection.slots + end, counts);
    const std::byte* values = static_cast<const std::byte*>(op.values) + first + bag * stride;
    for (uint32_t i = begin; i < end && !withdrawn; ++i) {
      if (!counts(selection.slots[i])) continue;
      items.push_back(
          {selection.slots[i], part, i, {values, selection.gradient_scale(i, counted), op.dtype}});
    }
  }
}

// Sorts with a stable radix sort, over only the `bits` bits that a slot can have.
void sort_by_slot(std::vector<Item>& items, std::vector<Item>& spare, int bits,
                  const Flag& withdrawn) {
  constexpr int kDigitBits = 8;
  spare.resize(items.size());
  for (int shift = 0; shift < bits && !withdrawn; shift += kDigitBits) {
    const auto digit = [&](const Item& item) {
      return item.slot >> shift & ((1 << kDigitBits) - 1);
    };
    std::array<uint32_t, 1 << kDigitBits> next{};
    for_each_until(withdrawn, items.size(), [&](uint32_t i) { ++next[digit(items[i])]; });
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0u);
    for_each_until(withdrawn, items.size(),
                   [&](uint32_t i) { spare[next[digit(items[i])]++] = items[i]; });
    items.swap(spare);
  }
}

}  // namespace

Prepared reserve(const Step& step) {
  size_t levels = 1;
  for (uint32_t leaves = leaves_per_child(step.count); leaves > 1; leaves /= kFanIn) ++levels;
  Prepared prepared;
  prepared.items.reserve(step.count);
  prepared.spare.reserve(step.count);
  prepared.sums.resize(levels * step.table->shape().dim);
  if (step.table->keyed()) {
    prepared.slots.resize(step.count);
    prepared.seen.resize(SlotAssigner::seen_count_for(step.count));
  }
  return prepared;
}

void prepare(const Step& step, Prepared& prepared, const Flag& withdrawn) {
  RowsView rows = step.table->rows();
  prepared.first_new = rows.slots;
  rows.slots += prepared.seen.size();
  for (uint32_t part = 0; const Op* op : step.parts) {
    list_items(*op, part++,
               step.table->keyed() ? assign_slots(*op, prepared, withdrawn) : op->selection, rows,
               prepared.items, withdrawn);
  }
  sort_by_slot(prepared.items, prepared.spare, std::bit_width(rows.slots - 1), withdrawn);
}

}  // namespace hotrows::cpu
