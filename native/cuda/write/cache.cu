// Changes to the caches of host tables.
#include "cuda/common/launch.cuh"
#include "cuda/common/slices.cuh"
#include "cuda/write/write.h"

namespace hotrows::cuda {
namespace {

struct LineCopier {
  static constexpr int kThreads = 128;
  CacheView cache;
  RowsView rows;

  // The warp fills the line of each of its threads that has one.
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

// A warp copies its rows one after another, each a trip over the bus, so few threads have one.
constexpr unsigned kSpacing = 8;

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

struct Admit {
  static constexpr int kThreads = LineCopier::kThreads;
  LineCopier lines;

  __device__ void run(unsigned block) const {
    const uint64_t thread = thread_index<Admit>(block), position = thread / kSpacing;
    const bool mine = thread % kSpacing == 0 && position < lines.cache.wanted_count;
    lines.fill(mine ? lines.cache.admit(position) : CacheView::Move{});
  }
};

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
    // A deleted key's line stays a true copy of its slot, which the next key there overwrites.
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
