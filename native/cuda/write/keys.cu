// This file implements the kernels that change a table's hash index.
#include "cuda/common/launch.cuh"
#include "cuda/common/slices.cuh"
#include "cuda/write/write.h"
#include "device/initial_rows.h"

namespace hotrows::cuda {
namespace {

// `StepKeys` gives each thread one of a step's sorted entries. Only a thread whose entry starts a
// run does any work, so each distinct key is handled once.
struct StepKeys {
  static constexpr int kThreads = 256;
  IndexView index;
  Run* runs;
  const int64_t* keys;
  uint32_t count;

  // Returns the run that starts at this thread's entry, or null.
  __device__ Run* run(unsigned block) const {
    const uint64_t i = thread_index<StepKeys>(block);
    return i < count && runs[i].length ? runs + i : nullptr;
  }
};

// `FindAgain` is the kernel that looks new keys up again, because an earlier step of the batch may
// have inserted them.
struct FindAgain {
  static constexpr int kThreads = StepKeys::kThreads;
  StepKeys step;

  __device__ void run(unsigned block) const {
    Run* run = step.run(block);
    if (run && run->slot == kNoSlot) run->slot = step.index.find(step.keys[run->position]);
  }
};

// `InsertKeys` is the kernel that adds new keys. Each thread inserts one key, and its whole warp
// then initialises that slot's row and optimizer state.
struct InsertKeys {
  static constexpr int kThreads = StepKeys::kThreads;
  StepKeys step;
  const int64_t* seeds;
  RowsView rows;
  StateView state;
  Init init;
  bool starts_rows;  // This is false for a put, which overwrites the rows anyway.

  __device__ void run(unsigned block) const {
    Run* run = step.run(block);
    int64_t seed = 0, slot = kNoSlot;
    if (run && run->slot == kNoSlot) {
      seed = seeds[run->position];
      run->slot = slot = step.index.insert(step.keys[run->position]);
    }
    if (!starts_rows && !state.data) return;
    for (unsigned left = __ballot_sync(kAllLanes, slot != kNoSlot); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      set_up(__shfl_sync(kAllLanes, slot, lane), __shfl_sync(kAllLanes, seed, lane));
    }
  }

  __device__ void set_up(int64_t slot, int64_t seed) const {
    const uint32_t lane = threadIdx.x % kWarp;
    if (starts_rows) {
      with_type(rows.dtype, [&](auto zero) {
        write_initial<decltype(zero)>(rows.at(slot), rows.dim, init, seed, lane, kWarp);
      });
    }
    for (uint32_t i = lane; state.data && i < state.per_slot; i += kWarp) {
      state.at(slot)[i] = state.initial;
    }
  }
};

// `Erase` is the kernel that removes keys from the index, with one thread for each distinct key.
struct Erase {
  static constexpr int kThreads = StepKeys::kThreads;
  StepKeys step;

  __device__ void run(unsigned block) const {
    if (const Run* run = step.run(block)) step.index.erase(step.keys[run->position], run->slot);
  }
};

// `ReportSize` is the one-thread kernel that copies the table's size to pinned memory for the host.
struct ReportSize {
  static constexpr int kThreads = 1;
  const uint32_t* size;
  uint32_t* to;

  __device__ void run(unsigned) const { *to = *size; }
};

// `Rehash` is the kernel that copies an index into a larger one, with one thread for each old cell.
struct Rehash {
  static constexpr int kThreads = 256;
  IndexView from, to;

  __device__ void run(unsigned block) const {
    const uint64_t i = thread_index<Rehash>(block);
    if (i >= from.cell_count) return;
    if (const IndexCell cell = load_once<IndexCell>(from.cells + i); cell.slot_plus_one)
      to.insert_cell(cell.key, cell.slot_plus_one);
  }
};

}  // namespace

void change_keys(const Wave& wave, bool first_wave, const Prepared& prepared, cudaStream_t stream) {
  if (std::ranges::none_of(wave, &Step::resizes)) return;
  const auto each = [&](auto launch, auto add) {
    for (const Step* step : wave) {
      const PreparedStep& ready = prepared.steps[step->index];
      const StepKeys keys{step->table->index(), ready.runs, ready.keys, step->count};
      if (step->resizes()) add(launch, *step, keys);
    }
    launch.go();
  };
  each(Launch<FindAgain>(stream), [&](auto& launch, const Step& step, const StepKeys& keys) {
    if (step.new_keys && !first_wave) launch.add({keys}, step.count);
  });
  each(Launch<InsertKeys>(stream), [&](auto& launch, const Step& step, const StepKeys& keys) {
    const Table& table = *step.table;
    if (!step.new_keys) return;
    launch.add({keys, prepared.steps[step.index].seeds, table.rows(), table.state(),
                table.settings().init, step.kind == OpKind::kUpdate},
               step.count);
  });
  each(Launch<Erase>(stream), [&](auto& launch, const Step& step, const StepKeys& keys) {
    if (step.kind == OpKind::kDelete) launch.add({keys}, step.count);
  });
  each(Launch<ReportSize>(stream), [&](auto& launch, const Step& step, const StepKeys& keys) {
    launch.add({keys.index.size, step.size_after}, 1);
  });
}

void rehash(const IndexView& from, const IndexView& to, cudaStream_t stream) {
  launch(Rehash{from, to}, from.cell_count, stream);
}

void load_key_kernels() { load_kernels<FindAgain, InsertKeys, Erase, ReportSize, Rehash>(); }

}  // namespace hotrows::cuda
