// This header computes one node of the tree in which a row's gradients are summed.
// device/optimizer.h describes the tree.
#pragma once

#include "cuda/common/slices.cuh"
#include "cuda/write/prepare.h"

namespace hotrows::cuda {

// Adds term(from) through term(count - 1) to `sum` in order, with kDepth loads in flight.
template <int N, int kDepth, class Term>
__device__ __forceinline__ Pack<float, N> sum_terms(Pack<float, N> sum, uint32_t from,
                                                    uint32_t count, unsigned& saturated,
                                                    Term term) {
  for (uint32_t at = from; at < count; at += kDepth) {
    WriteEntry source[kDepth];
    Pack<float, N> slice[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) source[d] = term(min(at + d, count - 1));
#pragma unroll
    for (int d = 0; d < kDepth; ++d) slice[d] = load_once<Pack<float, N>>(source[d].values);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      // Terms beyond the end get a scale of 0. With a branch instead, the compiler would delay each
      // load until its use.
      const float scale = at + d < count ? source[d].scale : 0.0f;
#pragma unroll
      for (int c = 0; c < N; ++c) sum[c] = accumulate(sum[c], scale * slice[d][c], saturated);
    }
  }
  return sum;
}

// `Children` addresses the children of one tree node, for the slice of the row at `column`.
struct Children {
  const WriteEntry* entries;
  float* partials;
  uint32_t dim, column, run_start;
  uint32_t first;   // The node's first chunk.
  uint32_t stride;  // The number of chunks under each child, or 0 if the children are entries.

  __device__ float* partial(uint32_t chunk) const {
    return partials + size_t{chunk_index(run_start, chunk)} * dim + column;
  }

  // Adds children [from, count) to `sum`.
  template <int N, int kDepth>
  __device__ __forceinline__ Pack<float, N> add(Pack<float, N> sum, uint32_t from, uint32_t count,
                                                unsigned& saturated) const {
    if (stride) {
      return sum_terms<N, kDepth>(sum, from, count, saturated, [&](uint32_t child) {
        return WriteEntry{partial(first + child * stride), 1.0f, DType::kFloat32};
      });
    }
    return sum_terms<N, kDepth>(sum, from, count, saturated, [&](uint32_t child) {
      WriteEntry entry = load_constant<WriteEntry>(entries + run_start + first * kFanIn + child);
      entry.values = static_cast<const float*>(entry.values) + column;
      return entry;
    });
  }
};

}  // namespace hotrows::cuda
