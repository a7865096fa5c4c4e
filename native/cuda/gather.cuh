// The kernels of a lookup.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"

namespace hotrows::cuda {

struct GatherArguments {
  const void* rows;
  uint64_t num_slots;
  const int64_t* slots;
  uint32_t* fault;
  void* out;
  uint64_t total;  // Pieces.
  Pieces pieces;
};

// Each thread moves kDepth pieces, with all their loads in flight at once.
template <class From, class To, int kThreads, int kDepth, class Convert>
__device__ __forceinline__ void gather(const GatherArguments& a, unsigned block, Convert convert) {
  const uint64_t first = uint64_t{block} * (kThreads * kDepth) + threadIdx.x;
  uint64_t slot[kDepth];
  uint32_t piece[kDepth];
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    // Past the end, threads repeat the last piece, so that no load needs a branch.
    const Place place = a.pieces.place(min(first + d * kThreads, a.total - 1));
    slot[d] = __ldg(a.slots + place.row);
    piece[d] = place.piece;
  }
  From value[kDepth];
  bool absent = false;
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    value[d] = {};
    if (slot[d] < a.num_slots) {
      value[d] = load_constant<From>(static_cast<const From*>(a.rows) + slot[d] * a.pieces.per_row +
                                     piece[d]);
    } else {
      absent = true;
    }
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const uint64_t i = first + d * kThreads;
    if (i < a.total) store_streaming<To>(static_cast<To*>(a.out) + i, convert(value[d]));
  }
  if (absent && a.fault) *a.fault = 1;
}

// Rows as they are stored, in pieces of up to 16 bytes.
struct Gather {
  static constexpr int kThreads = 256, kDepth = 4;
  GatherArguments arguments;
  uint32_t width;  // In pairs of bytes.

  __device__ void run(unsigned block) const {
    with_width<8>(width, [&](auto n) {
      using Piece = Pack<uint16_t, n()>;
      gather<Piece, Piece, kThreads, kDepth>(arguments, block, [](Piece piece) { return piece; });
    });
  }
};

// Rows in another dtype, in pieces of up to 4 values, which is 16 bytes of float32.
struct GatherAs {
  static constexpr int kThreads = 256, kDepth = 4;
  GatherArguments arguments;
  uint32_t width;
  DType from, to;

  __device__ void run(unsigned block) const {
    with_type(from, [&](auto stored) {
      with_type(to, [&](auto wanted) { run<decltype(stored), decltype(wanted)>(block); });
    });
  }

  template <class From, class To>
  __device__ __forceinline__ void run(unsigned block) const {
    if constexpr (!std::is_same_v<From, To>) {
      with_width<4>(width, [&](auto n) {
        gather<Pack<From, n()>, Pack<To, n()>, kThreads, kDepth>(
            arguments, block, [](auto piece) { return convert<To>(piece); });
      });
    }
  }
};

struct Find {
  static constexpr int kThreads = 256;
  RowsView rows;
  const int64_t* slots;
  uint8_t* found;
  uint32_t count;

  __device__ void run(unsigned block) const {
    if (const uint64_t i = thread_index<Find>(block); i < count) found[i] = rows.has(slots[i]);
  }
};

}  // namespace hotrows::cuda
