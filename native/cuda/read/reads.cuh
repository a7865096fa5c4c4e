// This header declares the launchers of the lookup and pooling kernels, and their input.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/read/row_source.cuh"
#include "request/job.h"

namespace hotrows::cuda {

// A `Read` is a part of a lookup or a pool, with its inputs at the addresses where kernels read
// them.
struct Read {
  const ReadPart* part;
  const Op* op;
  // This has only the part's ids, and its units as bags. The offsets still count from the op's
  // first id. If the op is indirect, the slots are the row addresses that `Locate` finds.
  Selection selection;
  const int64_t* seeds;
  float miss_rate;  // This estimates the fraction of the rows that are read over the PCIe bus.
  // If the op has segments, they are pooled into these two arrays, and `combiner` then reads them.
  float* segment_rows = nullptr;
  uint32_t* segment_counts = nullptr;
  SegmentCombiner combiner = {};

  void* result_row(uint32_t bag) const {
    return static_cast<std::byte*>(op->rows) +
           (op->first_element() + bag * op->stride()) * size_of(op->dtype);
  }
  // Returns the bytes in flight on the bus, as `Launch::add` takes them, for a kernel whose threads
  // each load `depth` rows at a time, and store one result after `steps` such loads.
  double bus_bytes(double depth, double steps) const {
    const double row_bytes = std::max<size_t>(op->table->shape().row_bytes(), 32);
    // Results count twice, because a thread goes on without waiting for its stores.
    const double stored =
        op->rows_on_device || segment_rows ? 0 : 2.0 * part->result_bytes() / steps;
    return std::max(selection.bags * depth * row_bytes * miss_rate, stored);
  }
  BySlot by_slot() const {
    const RowsView rows = op->table->rows();
    return {rows.at(0), rows.slots, static_cast<uint32_t>(rows.row_bytes())};
  }
  ByAddress by_address() const {
    return {op->table->zero_row(), seeds, op->table->settings().init};
  }
};

// `gather` starts the lookups among `reads`, and `pool` starts the pools.
void gather(std::span<const Read> reads, cudaStream_t stream);
void pool(std::span<const Read> reads, cudaStream_t stream);
void load_gather_kernels();
void load_pool_kernels();

}  // namespace hotrows::cuda
