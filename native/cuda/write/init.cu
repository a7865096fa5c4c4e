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
  uint64_t first;
  Init init;
  Shard shard;
  RowSlices columns;

  __device__ void run(unsigned block) const {
    const auto [row, column] = columns.locate(thread_index<Initialise>(block));
    const uint64_t slot = first + row;
    if (slot >= rows.slots) return;
    with_row_type(rows.dtype, [&, column = column](auto zero) {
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

// These kernels never wait for a store, so each block soon has many stores in flight on the bus. It
// has fewer if it also computes random values.
double bus_bytes(size_t bytes, Placement placement, bool random = false) {
  const double stores_in_flight = random ? 24 : 64;
  return placement == Placement::kHost ? bytes * stores_in_flight : 0;
}

}  // namespace

void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard,
                Placement placement, cudaStream_t stream) {
  const uint64_t count = rows.slots - first;
  launch(Initialise{rows, first, init, shard, RowSlices::of(rows.dim)}, count * rows.dim, stream,
         bus_bytes(count * rows.row_bytes(), placement, init.kind != InitKind::kZeros));
}

void fill(float* values, size_t count, float value, Placement placement, cudaStream_t stream) {
  launch(Fill{values, count, value}, count, stream, bus_bytes(count * sizeof(float), placement));
}

void load_init_kernels() { load_kernels<Initialise, Fill>(); }

}  // namespace hotrows::cuda
