// The ops of a batch of reads, as the kernels that move their rows take them.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/read/row_source.cuh"
#include "request/job.h"

namespace hotrows::cuda {

struct Read {
  const Op* op;
  Selection selection;  // Where the device should read it, with addresses if the op is indirect.
  const int64_t* seeds;

  BySlot by_slot() const {
    const RowsView rows = op->table->rows();
    return {rows.at(0), rows.slots, static_cast<uint32_t>(rows.row_bytes())};
  }
  ByAddress by_address() const {
    return {op->table->zero_row(), seeds, op->table->settings().init};
  }
};

// Each starts the reads of its own kind.
void gather(std::span<const Read> reads, cudaStream_t stream);
void pool(std::span<const Read> reads, cudaStream_t stream);
void load_gather_kernels();
void load_pool_kernels();

}  // namespace hotrows::cuda
