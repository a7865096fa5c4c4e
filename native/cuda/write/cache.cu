// This file implements the kernels that change the caches of host tables.
#include "cuda/common/launch.cuh"
#include "cuda/common/slices.cuh"
#include "cuda/write/write.h"

namespace hotrows::cuda {
namespace {

// A `LineCopier` copies rows from a host table into cache lines.
struct LineCopier {
  static constexpr int kThreads = 128;
  CacheView cache;
  RowsView rows;

  // Each lane may pass a row to copy. The whole warp copies those rows together, one after another.
  __device__ void fill(CacheView::Move mine) const {
    for (unsigned left = __ballot_sync(kAllLanes, mine.line != nullptr); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const uintptr_t line = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(mine.line), lane);
      const std::byte* row = rows.at(__shfl_sync(kAllLanes, mine.slot, lane));
      const uint32_t pairs = cache.row_bytes / 2 | 8;
      with_width<8>(pairs & -pairs, [&](auto n) {
        using Slice = Pack<uint16_t, n()>;
        for (uint32_t at = threadIdx.x % kWarp * sizeof(Slice); at < cache.row_bytes;
             at += kWarp * sizeof(Slice)) {
          store(reinterpret_cast<std::byte*>(line) + at, load<Slice>(row + at));
        }
      });
    }
  }
};

// Only one thread in this many is given a row, because a warp copies its rows sequentially and each
// copy waits for the PCIe bus.
constexpr unsigned kSpacing = 8;

// `WriteThrough` is the kernel that refreshes the cached copies of the rows that a step changed.
struct WriteThrough {
  static constexpr int kThreads = LineCopier::kThreads;
  LineCopier lines;
  const Run* runs;
  uint32_t count;

  __device__ void run(unsigned block) const {
    const uint64_t thread = thread_index<WriteThrough>(block), i = thread / kSpacing;
    CacheView::Move move{};
    if (thread % kSpacing == 0 && i < count && runs[i].length) {
      move.slot = runs[i].slot;
      move.line = lines.cache.find(move.slot);
    }
    lines.fill(move);
  }
};

// `Admit` is the kernel that assigns cache lines to nominated slots, and copies their rows in.
struct Admit {
  static constexpr int kThreads = LineCopier::kThreads;
  LineCopier lines;

  __device__ void run(unsigned block) const {
    const uint64_t thread = thread_index<Admit>(block), position = thread / kSpacing;
    const bool mine = thread % kSpacing == 0 && position < lines.cache.wanted_count;
    lines.fill(mine ? lines.cache.admit(position) : CacheView::Move{});
  }
};

// `Age` is the kernel that halves a cache's read counts, with one thread for each set.
struct Age {
  static constexpr int kThreads = 256;
  CacheView cache;

  __device__ void run(unsigned block) const {
    if (const uint64_t set = thread_index<Age>(block); set < cache.set_count) cache.age(set);
  }
};

}  // namespace

void write_through(const Wave& wave, const Prepared& prepared, cudaStream_t stream) {
  Launch<WriteThrough> launch(stream);
  for (const Step* step : wave) {
    const Table& table = *step->table;
    // A delete leaves the slot's row unchanged, so its line stays correct. The write that reuses
    // the slot refreshes the line.
    if (!table.cache().lines || step->kind == OpKind::kDelete) continue;
    launch.add({{table.cache(), table.rows()}, prepared.steps[step->index].runs, step->count},
               uint64_t{step->count} * kSpacing);
  }
  launch.go();
}

void refill(std::span<const Refill> refills, cudaStream_t stream) {
  Launch<Admit> admits(stream);
  for (const Refill& due : refills) {
    const CacheView& cache = due.table->cache();
    admits.add({{cache, due.table->rows()}}, uint64_t{cache.wanted_count} * kSpacing);
  }
  admits.go();
  Launch<Age> ages(stream);
  for (const Refill& due : refills) {
    if (due.ages) ages.add({due.table->cache()}, due.table->cache().set_count);
  }
  ages.go();
}

void load_cache_kernels() { load_kernels<WriteThrough, Admit, Age>(); }

}  // namespace hotrows::cuda
