// The kernel of a pool. A thread walks one bag for one piece of the row, so a bag is summed in the
// order of its ids.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"

namespace hotrows::cuda {

struct Pool {
  static constexpr int kThreads = 128;
  static constexpr int kDepth = 8;  // Rows in flight for each thread.
  RowsView rows;
  Selection selection;
  float* out;
  Pieces pieces;

  __device__ void run(unsigned block) const {
    const Place place = pieces.place(thread_index<Pool>(block));
    if (place.row >= selection.bags) return;
    with_type(rows.dtype, [&](auto zero) {
      using T = decltype(zero);
      constexpr int kWidest = 16 / sizeof(T);
      const auto reduce_as = [&](auto n) {
        if (selection.mode == Mode::kMax) {
          reduce<T, n(), true>(place);
        } else {
          reduce<T, n(), false>(place);
        }
      };
      // Most dims take the first branch, which spares them the division.
      with_width<kWidest>(
          pieces.per_row * kWidest == rows.dim ? kWidest : rows.dim / pieces.per_row, reduce_as);
    });
  }

  template <class T, int N, bool kMax>
  __device__ __forceinline__ void reduce(Place place) const {
    const uint32_t end = selection.begin(place.row + 1), column = place.piece * N;
    Pack<float, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) result[c] = kMax ? -INFINITY : 0.0f;
    uint32_t counted = 0;
    for (uint32_t at = selection.begin(place.row); at < end; at += kDepth) {
      int64_t slot[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) slot[d] = __ldg(selection.slots + min(at + d, end - 1));
      Pack<T, N> piece[kDepth];
      bool counts[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        counts[d] = at + d < end && selection.counts(rows, slot[d]);
        if (counts[d]) {
          piece[d] = load_constant<Pack<T, N>>(rows.row<T>(slot[d]) + column);
        } else if (at + d < end) {
          selection.leave_out(slot[d]);
        }
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (!counts[d]) continue;
        const float weight = !kMax && selection.weights ? __ldg(selection.weights + at + d) : 1.0f;
#pragma unroll
        for (int c = 0; c < N; ++c) {
          const float value = widen(piece[d][c]);
          result[c] = kMax ? (result[c] < value ? value : result[c]) : result[c] + weight * value;
        }
        ++counted;
      }
    }
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (counted == 0) {
        result[c] = 0;
      } else if (!kMax && selection.mode == Mode::kMean) {
        result[c] /= static_cast<float>(counted);
      }
    }
    store_streaming(out + place.row * rows.dim + column, result);
  }
};

}  // namespace hotrows::cuda
