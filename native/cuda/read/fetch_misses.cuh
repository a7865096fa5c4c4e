// This header speeds up large reads of a cached host table. Such a read first copies its cache
// misses to the GPU, roughly in the order of their addresses. In the order of the ids, address
// translation would limit the PCIe bus to under half its speed.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/slices.cuh"
#include "request/job.h"

namespace hotrows::cuda {

// `MissBins` is the GPU memory for one op's cache misses. Each bin collects up to kRows misses from
// one address range of the table.
struct MissBins {
  static constexpr uint32_t kRows = 256;
  // The misses in each bin, including those that did not fit. This must start zeroed.
  uint32_t* fills = nullptr;
  uintptr_t* sources = nullptr;
  std::byte* rows = nullptr;
  uint32_t count = 0, row_bytes = 0;
  float bins_per_byte = 0;

  // Returns how many bins are worth using within `budget` bytes, which may be 0. Bins do not merge
  // repeated ids, so they help only if a cache serves the hot rows. A small table or a small read
  // has too few addresses to translate to benefit.
  static uint32_t count_for(const ReadPart& part, size_t budget) {
    const Op& op = *part.op;
    constexpr size_t kMinTableBytes = size_t{256} << 20;
    constexpr uint32_t kMinIds = 32768, kIdsForEachMiss = 7;
    const RowsView rows = op.table->rows();
    if (!op.table->cache().lines || part.ids() < kMinIds ||
        rows.slots * rows.row_bytes() < kMinTableBytes) {
      return 0;
    }
    return std::min<size_t>(part.ids() / kIdsForEachMiss, budget / rows.row_bytes()) / kRows;
  }

  static MissBins allocate_from(BumpAllocator& block, const RowsView& table, uint32_t count) {
    return {block.take<uint32_t>(count),
            block.take<uintptr_t>(count * kRows),
            block.take<std::byte>(count * kRows * table.row_bytes()),
            count,
            static_cast<uint32_t>(table.row_bytes()),
            static_cast<float>(count) / static_cast<float>(table.slots * table.row_bytes())};
  }

  // Adds a missed row of the table that starts at `first` to its bin. It returns the address where
  // the row's copy will be, or the row's own address if the bin is full.
  __device__ uintptr_t add(uintptr_t row, const void* first) const {
    const float offset = row - reinterpret_cast<uintptr_t>(first);
    const uint32_t bin = min(static_cast<uint32_t>(offset * bins_per_byte), count - 1);
    const uint32_t position = atomicAdd(fills + bin, 1);
    if (position >= kRows) return row;
    sources[bin * kRows + position] = row;
    return reinterpret_cast<uintptr_t>(rows + size_t{bin * kRows + position} * row_bytes);
  }
};

// `FetchMisses` is the kernel that copies the binned rows from host memory to the GPU. Each thread
// copies one slice.
struct FetchMisses {
  static constexpr int kThreads = 256;
  MissBins bins;
  RowSlices slices;
  uint32_t width;  // The width of a slice, in units of 2 bytes.

  static FetchMisses of(const MissBins& bins) {
    const uint32_t width = alignment_of(bins.row_bytes / 2, 8);
    return {bins, RowSlices::of(bins.row_bytes / 2 / width), width};
  }
  uint64_t threads() const { return uint64_t{bins.count} * MissBins::kRows * slices.per_row; }

  __device__ void run(unsigned block) const {
    const uint64_t i = thread_index<FetchMisses>(block);
    const SlicePosition where = slices.locate(i);
    const uint32_t bin = where.row / MissBins::kRows;
    if (bin >= bins.count || where.row % MissBins::kRows >= bins.fills[bin]) return;
    with_width<8>(width, [&](auto n) {
      using Slice = Pack<uint16_t, n()>;
      const auto* row = reinterpret_cast<const Slice*>(bins.sources[where.row]);
      store(reinterpret_cast<Slice*>(bins.rows) + i, load_constant<Slice>(row + where.slice));
    });
  }
};

}  // namespace hotrows::cuda
