// This header defines the kernels that prepare a write, in the order in which they run. The sort
// runs between `ListEntries` and `FindRuns`.
#pragma once

#include "cuda/common/counters.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/write/binary_search.cuh"
#include "cuda/write/gradient_sums.cuh"

namespace hotrows::cuda {

// `CheckValues` is the kernel that validates an array that the caller keeps on the GPU. Each thread
// reads kDepth slices, and sets the fault flag if a value is NaN or its magnitude exceeds `most`.
struct CheckValues {
  static constexpr int kThreads = 256, kDepth = 4;
  const void* values;
  uint64_t total;  // The number of slices.
  uint32_t* fault;
  float most;
  uint32_t width;
  DType dtype;

  __device__ void run(unsigned block) const {
    with_type(dtype, [&](auto zero) {
      with_width<4>(width, [&](auto n) { scan<Pack<decltype(zero), n()>, n()>(block); });
    });
  }

  template <class Slice, int N>
  __device__ __forceinline__ void scan(unsigned block) const {
    const uint64_t first = uint64_t{block} * (kThreads * kDepth) + threadIdx.x;
    bool good = true;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const Slice slice = load_constant<Slice>(static_cast<const Slice*>(values) +
                                               min(first + d * kThreads, total - 1));
#pragma unroll
      for (int c = 0; c < N; ++c) good &= within(slice[c], most);
    }
    if (!good) *fault = 1;
  }
};

// `AssignSlots` is the kernel that turns a keyed table's keys into real or provisional slots, with
// one thread for each id.
struct AssignSlots {
  static constexpr int kThreads = IdCounters::kIds;
  SlotAssigner assigner;
  Selection selection;
  int64_t* slots;
  IdCounters* block_counters;
  bool adds;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<AssignSlots>(block);
    IdOutcome outcome;
    if (i < selection.count)
      slots[i] = assigner.assign(selection, selection.slots + i, adds, outcome);
    report(outcome, i, block_counters + block);
  }
};

// Returns the bag that has the id at this position.
__device__ __forceinline__ uint32_t bag_of(const Selection& selection, uint32_t position) {
  if (!selection.offsets) return position / selection.bag_size;
  return partition_point(0, selection.bags,
                         [&](uint32_t bag) { return selection.offsets[bag + 1] <= position; });
}

// `CountSkipped` is the kernel that counts the skipped ids of each bag, for the divisor of a mean.
// Each thread checks one id, and the counts must start at zero.
struct CountSkipped {
  static constexpr int kThreads = 256;
  RowsView rows;
  Selection selection;
  uint32_t* skipped;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<CountSkipped>(block);
    const bool skips = i < selection.count && !selection.counts(rows, selection.slots[i]);
    const unsigned skipping = __ballot_sync(kAllLanes, skips);
    if (!skips) return;
    // One lane adds for all that are in the same bag.
    const uint32_t bag = bag_of(selection, i);
    const unsigned same_bag = __match_any_sync(skipping, bag);
    if (i % kWarp + 1 == __ffs(same_bag)) atomicAdd(skipped + bag, __popc(same_bag));
  }
};

// `ListEntries` is the kernel that builds the sort's input. Each thread gives one id its
// `WriteEntry`, and a sort key made of its step and its slot. A skipped id gets the slot after the
// last of `rows`, so it sorts to the end of its step.
struct ListEntries {
  static constexpr int kThreads = 256;
  RowsView rows;
  Selection selection;
  const int64_t *op_keys, *op_seeds;
  const void* values;
  const uint32_t* skipped;  // The output of `CountSkipped`, or null.
  uint64_t step_bits;
  // These are the batch's arrays, in which this op starts at `first`.
  uint64_t* sort_keys;
  uint32_t* positions;
  WriteEntry* entries;
  int64_t *keys, *seeds;  // These are the same array unless the op has string keys.
  uint32_t first;
  uint32_t stride;  // The rows of `values` are this many bytes apart.
  DType dtype;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<ListEntries>(block);
    if (i >= selection.count) return;
    const int64_t slot = selection.slots[i];
    const bool counts = selection.counts(rows, slot);
    if (!counts) selection.leave_out(slot);
    const uint32_t bag = bag_of(selection, i);
    const uint32_t in_bag =
        selection.begin(bag + 1) - selection.begin(bag) - (skipped ? skipped[bag] : 0);
    const uint32_t at = first + i;
    sort_keys[at] = step_bits | (counts ? slot : rows.slots);
    positions[at] = at;
    keys[at] = op_keys[i];
    if (seeds != keys) seeds[at] = op_seeds[i];
    entries[at] = {static_cast<const std::byte*>(values) + size_t{bag} * stride,
                   selection.gradient_scale(i, in_bag), dtype};
  }
};

// A `Chunk` identifies up to kFanIn consecutive entries of a long run.
struct alignas(16) Chunk {
  uint32_t run_start, index;
  uint32_t run_length;  // This is 0 if the element holds no chunk.
  uint32_t padding = 0;
};

// `FindRuns` is the kernel that finds a step's runs and chunks. Each thread moves one entry to its
// sorted position, and records the run or chunk that starts there, if any.
struct FindRuns {
  static constexpr int kThreads = 256;
  static_assert(kFanIn == kWarp, "a warp's entries hold one pair of chunk places");
  const uint64_t* sorted_keys;
  const uint32_t* sorted_positions;
  const WriteEntry* batch_entries;
  WriteEntry* entries;
  Run* runs;
  Chunk* chunks;
  uint64_t step_bits, num_slots;
  uint64_t first_new;  // Slots from this number on are the provisional slots of new keys.
  uint32_t count;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<FindRuns>(block), lane = i % kWarp;
    if (i - lane >= count) return;
    const Chunk chunk = i < count ? visit(i) : Chunk{};
    const unsigned firsts = __ballot_sync(kAllLanes, chunk.run_length && chunk.index == 0);
    const unsigned laters = __ballot_sync(kAllLanes, chunk.run_length && chunk.index != 0);
    if (chunk.run_length) chunks[chunk_index(chunk.run_start, chunk.index)] = chunk;
    if (lane < 2 && !(lane ? firsts : laters)) chunks[2 * (i / kWarp) + lane] = {};
  }

  // Fills in entry i and its `Run`, and returns the chunk that starts there, if any.
  __device__ Chunk visit(uint32_t i) const {
    const uint64_t key = sorted_keys[i], slot = key ^ step_bits;
    const uint32_t position = sorted_positions[i];
    entries[i] = batch_entries[position];
    const bool counts = slot < num_slots, starts_run = i == 0 || sorted_keys[i - 1] != key;
    const uint32_t length = counts && starts_run ? run_end(i, key) - i : 0;
    runs[i] = {slot < first_new ? static_cast<int64_t>(slot) : kNoSlot, length, position};
    if (length > kFanIn) return {i, 0, length};
    if (!counts || i < kFanIn || sorted_keys[i - kFanIn] != key) return {};
    const uint32_t start =
        partition_point(0, i - kFanIn, [&](uint32_t j) { return sorted_keys[j] < key; });
    if ((i - start) % kFanIn) return {};
    return {start, (i - start) / kFanIn, run_end(i, key) - start};
  }

  // Returns the end of the run that contains entry `inside`. It uses an exponential search, because
  // most runs are short.
  __device__ uint32_t run_end(uint32_t inside, uint64_t key) const {
    uint32_t reach = 1;
    for (; reach < count - inside && sorted_keys[inside + reach] == key; reach *= 2)
      inside += reach;
    return partition_point(inside + 1, min(inside + reach, count),
                           [&](uint32_t j) { return sorted_keys[j] == key; });
  }
};

// `SumChunks` is the kernel that sums one level of the gradient trees of long runs, except for the
// roots. Each thread sums one slice of one node. A node's sum overwrites that of its first child.
struct SumChunks {
  static constexpr int kThreads = 128, kDepth = 8;
  const Chunk* chunks;
  const WriteEntry* entries;
  float* partials;
  uint32_t* saturated;
  RowSlices slices;
  uint32_t chunk_count, dim, width;
  uint32_t stride;  // The number of chunks under each child, or 0 if the children are entries.

  __device__ void run(unsigned block) const {
    const SlicePosition where = slices.locate(thread_index<SumChunks>(block));
    if (where.row >= chunk_count) return;
    const Chunk chunk = load_constant<Chunk>(chunks + where.row);
    // The number of entries under each child.
    const uint32_t leaves = stride ? stride * kFanIn : 1;
    if (chunk.run_length <= leaves * kFanIn || chunk.index % leaves) return;
    const uint32_t count = min(kFanIn, (chunk.run_length - chunk.index * kFanIn - 1) / leaves + 1);
    const Children children{entries,         partials,    dim,   where.slice * width,
                            chunk.run_start, chunk.index, stride};
    unsigned overflowed = 0;
    with_width<4>(width, [&](auto n) {
      store(children.partial(chunk.index), children.add<n(), kDepth>({}, 0, count, overflowed));
    });
    if (overflowed) *saturated = 1;
  }
};

template <>
inline constexpr int kResidentBlocks<SumChunks> = 4;

}  // namespace hotrows::cuda
