#include "request/read_slices.h"

#include <ranges>

namespace hotrows {
namespace {

// The last slice of a job may be this many times the usual size, so that none is tiny.
constexpr double kLastSlice = 1.5;
// The segments' results take scratch memory. They count this many times, which keeps them to a
// small part of a slice's size.
constexpr size_t kScratchCost = 16;

uint32_t segments_in(uint32_t ids) {
  return ids <= kMaxOrdinaryBag ? 1 : (ids + kSegmentIds - 1) / kSegmentIds;
}

bool has_long_bag(const Selection& selection) {
  if (selection.count <= kMaxOrdinaryBag) return false;
  if (!selection.offsets) return selection.bag_size > kMaxOrdinaryBag;
  uint32_t longest = 0;
  for (uint32_t bag = 0; bag < selection.bags; ++bag)
    longest = std::max(longest, selection.offsets[bag + 1] - selection.offsets[bag]);
  return longest > kMaxOrdinaryBag;
}

void download_offsets(Op& op, Job& job, Backend& backend, StagingPool& staging) {
  const size_t bytes = (size_t{op.selection.bags} + 1) * sizeof(uint32_t);
  std::byte* copy = job.bag_memory.emplace_back(staging.take(bytes)).get();
  backend.copy(copy, op.selection.offsets, bytes, Placement::kDevice);
  op.selection.offsets = reinterpret_cast<const uint32_t*>(copy);
  op.offsets_on_device = false;
}

void divide_into_segments(Op& op, Job& job, StagingPool& staging) {
  const Selection& selection = op.selection;
  const auto length = [&](uint32_t bag) { return selection.begin(bag + 1) - selection.begin(bag); };
  Segments& segments = op.segments;
  for (uint32_t bag = 0; bag < selection.bags; ++bag) segments.count += segments_in(length(bag));
  uint32_t *offsets, *of_bags;
  const auto lay_out = [&](BumpAllocator block) {
    segments.offsets = offsets = block.take<uint32_t>(size_t{segments.count} + 1);
    segments.of_bags = of_bags = block.take<uint32_t>(size_t{selection.bags} + 1);
    segments.carried_rows = block.take<float>(2 * op.table->shape().dim);
    segments.carried_counts = block.take<uint32_t>(2);
    return block.used();
  };
  lay_out(BumpAllocator(job.bag_memory.emplace_back(staging.take(lay_out(BumpAllocator()))).get()));
  uint32_t next = 0;
  for (uint32_t bag = 0; bag < selection.bags; ++bag) {
    of_bags[bag] = next;
    for (uint32_t i = 0; i < segments_in(length(bag)); ++i)
      offsets[next++] = selection.begin(bag) + i * kSegmentIds;
  }
  of_bags[selection.bags] = next;
  offsets[next] = selection.count;
}

// Estimates a part's time on the device, as the bytes that the device could move in that time.
double cost_of(const ReadPart& part, const DeviceCosts& costs) {
  const Op& op = *part.op;
  const RowsView rows = op.table->shape();
  const double ids = part.ids(), results = part.result_bytes();
  const double over_the_bus = ids * rows.row_bytes() * op.table->miss_rate() +
                              (op.rows_on_device ? 0 : results) +
                              (op.ids_on_device ? 0 : ids * sizeof(int64_t));
  return part.work() + over_the_bus * costs.bus_byte +
         (op.segments.count ? results * kScratchCost : 0);
}

double remaining_cost(Job& job, const DeviceCosts& costs) {
  double cost = 0;
  for (size_t i = job.progress.op; i < job.ops.size(); ++i) {
    Op& op = job.ops[i];
    const uint32_t first = i == job.progress.op ? job.progress.unit : 0;
    cost += cost_of(ReadPart::of(job, op, first, op.units()), costs);
  }
  return cost;
}

}  // namespace

void plan_read(Job& job, Backend& backend, StagingPool& staging) {
  const DeviceCosts costs = backend.costs();
  for (Op& op : job.ops) {
    if (op.kind != OpKind::kPool) continue;
    if (op.offsets_on_device && op.may_have_long_bag) download_offsets(op, job, backend, staging);
    if (!op.offsets_on_device && has_long_bag(op.selection)) divide_into_segments(op, job, staging);
  }
  job.sliced = job.large() && remaining_cost(job, costs) > kLastSlice * costs.slice_bytes;
  // The host needs the offsets to decide where slices end.
  for (Op& op : job.ops) {
    if (job.sliced && op.offsets_on_device) download_offsets(op, job, backend, staging);
  }
}

void add_next_slice(Job& job, const DeviceCosts& costs, std::vector<ReadPart>& parts) {
  auto& [next_op, next_unit, slices] = job.progress;
  ++slices;
  const bool cuts = job.sliced && remaining_cost(job, costs) > kLastSlice * costs.slice_bytes;
  double room = costs.slice_bytes;
  for (; next_op < job.ops.size() && room > 0; ++next_op, next_unit = 0) {
    Op& op = job.ops[next_op];
    const auto part_until = [&](uint32_t last) { return ReadPart::of(job, op, next_unit, last); };
    uint32_t last = op.units();
    if (cuts && next_unit < last) {
      // The part ends with the first unit that does not fit, so it is never empty.
      const auto fits = [&](uint32_t end) { return cost_of(part_until(end), costs) < room; };
      const auto ends = std::views::iota(next_unit + 1, last);
      last = next_unit + 1 + (std::ranges::partition_point(ends, fits) - ends.begin());
      room -= cost_of(part_until(last), costs);
    }
    parts.push_back(part_until(last));
    if (last == op.units()) continue;
    next_unit = last;
    return;
  }
}

}  // namespace hotrows
