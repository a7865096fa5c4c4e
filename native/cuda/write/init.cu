// This file implements the kernels that initialise a table's rows and optimizer state.
#include "cuda/common/launch.cuh"
#include "cuda/common/slices.cuh"
#include "cuda/write/write.h"
#include "device/initial_rows.h"

namespace hotrows::cuda {
namespace {

// `Initialise` is the kernel that writes a dense table's initial rows, with one thread for each
// value.
struct Initialise {
  static constexpr int kThreads = 512;
  RowsView rows;
  Init init;
  Shard shard;
  RowSlices columns;

  __device__ void run(unsigned block) const {
    const auto [slot, column] = columns.locate(thread_index<Initialise>(block));
    if (slot >= rows.slots) return;
    with_row_type(rows.dtype, [&, slot = slot, column = column](auto zero) {
      write_initial<decltype(zero)>(rows.at(slot), rows.dim, init, shard.id_at(slot), column,
                                    rows.dim);
    });
  }
};

// `Fill` is the kernel that sets an array of floats to one value, with one thread for each element.
struct Fill {
  static constexpr int kThreads = 1024;
  float* values;
  size_t count;
  float value;

  __device__ void run(unsigned block) const {
    if (const uint64_t i = thread_index<Fill>(block); i < count) values[i] = value;
  }
};

}  // namespace

void initialise(const RowsView& rows, const Init& init, Shard shard, cudaStream_t stream) {
  launch(Initialise{rows, init, shard, RowSlices::of(rows.dim)}, rows.slots * rows.dim, stream);
}

void fill(float* values, size_t count, float value, cudaStream_t stream) {
  launch(Fill{values, count, value}, count, stream);
}

void load_init_kernels() { load_kernels<Initialise, Fill>(); }

}  // namespace hotrows::cuda
