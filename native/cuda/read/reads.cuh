// This header declares the launchers of the lookup and pooling kernels, and their input.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/read/row_source.cuh"
#include "request/job.h"

namespace hotrows::cuda {

// A `Read` is one lookup or pool op, with its inputs at the addresses where kernels read them.
struct Read {
  const Op* op;
  // If the op is indirect, the slots are the row addresses that `Locate` finds.
  Selection selection;
  const int64_t* seeds;

  void* first_row() const {
    return static_cast<std::byte*>(op->rows) + op->first_element() * size_of(op->dtype);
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
