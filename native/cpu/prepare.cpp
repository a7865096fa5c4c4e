#include "cpu/prepare.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace hotrows::cpu {
namespace {

void list(const Op& op, const RowsView& rows, std::vector<Item>& items) {
  const Selection& selection = op.selection;
  const auto counts = [&](int64_t slot) { return selection.counts(rows, slot); };
  const size_t stride = size_t{rows.dim} * size_of(op.dtype);
  for (uint32_t bag = 0; bag < selection.bags; ++bag) {
    const uint32_t begin = selection.begin(bag), end = selection.begin(bag + 1);
    const uint32_t counted = std::count_if(selection.slots + begin, selection.slots + end, counts);
    const std::byte* values = static_cast<const std::byte*>(op.values) + bag * stride;
    for (uint32_t i = begin; i < end; ++i) {
      if (!counts(selection.slots[i])) continue;
      items.push_back({selection.slots[i],
                       op.keys[i],
                       {values, selection.gradient_scale(i, counted), op.dtype}});
    }
  }
}

// A radix sort, which is stable, over only the bits that a slot can have.
void sort_by_slot(std::vector<Item>& items, std::vector<Item>& spare, int bits) {
  constexpr int kDigitBits = 8;
  spare.resize(items.size());
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    const auto digit = [&](const Item& item) {
      return item.slot >> shift & ((1 << kDigitBits) - 1);
    };
    std::array<uint32_t, 1 << kDigitBits> next{};
    for (const Item& item : items) ++next[digit(item)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0u);
    for (const Item& item : items) spare[next[digit(item)]++] = item;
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
  prepared.sums.resize(levels * step.table->rows().dim);
  return prepared;
}

void prepare(const Step& step, Prepared& prepared) {
  const RowsView rows = step.table->rows();
  for (const Op* op : step.parts) list(*op, rows, prepared.items);
  sort_by_slot(prepared.items, prepared.spare, std::bit_width(rows.slots - 1));
}

}  // namespace hotrows::cpu
