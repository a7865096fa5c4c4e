// The kernel of a pool. A thread walks one bag for one piece of the row, so a bag is summed in the
// order of its ids.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"

namespace hotrows::cuda {

struct Pool {
  static constexpr int kThreads = 128;
  static constexpr int kDepth = 8;  // Rows in flight for each thread.
  enum Kind { kPlain, kWeighted, kLargest };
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
          reduce<T, n(), kLargest>(place);
        } else if (selection.weights) {
          reduce<T, n(), kWeighted>(place);
        } else {
          reduce<T, n(), kPlain>(place);
        }
      };
      // Most dims take the first branch, which spares them the division.
      with_width<kWidest>(
          pieces.per_row * kWidest == rows.dim ? kWidest : rows.dim / pieces.per_row, reduce_as);
    });
  }

  template <class T, int N, Kind kKind>
  __device__ __forceinline__ void reduce(Place place) const {
    constexpr bool kMax = kKind == kLargest;
    const uint32_t begin = selection.begin(place.row), end = selection.begin(place.row + 1);
    const uint32_t column = place.piece * N;
    Pack<float, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) result[c] = kMax ? -INFINITY : 0.0f;
    uint32_t counted = 0;
    for (uint32_t at = begin; at < end; at += kDepth) {
      int64_t slot[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) slot[d] = __ldg(selection.slots + min(at + d, end - 1));
      // No branches from here to the sums, so that all the loads are in flight together. An id
      // that does not count reads slot 0 instead.
      Pack<T, N> piece[kDepth];
      bool counts[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        counts[d] = (at + d < end) & selection.counts(rows, slot[d]);
        piece[d] = load_once<Pack<T, N>>(rows.row<T>(counts[d] ? slot[d] : 0) + column);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        float weight = 1;
        if constexpr (kKind == kWeighted) weight = __ldg(selection.weights + min(at + d, end - 1));
        if (!counts[d]) weight = 0;  // Rows are finite, so this adds nothing.
#pragma unroll
        for (int c = 0; c < N; ++c) {
          const float value = widen(piece[d][c]);
          if constexpr (kMax) {
            result[c] = counts[d] & (result[c] < value) ? value : result[c];
          } else {
            result[c] += weight * value;
          }
        }
        counted += counts[d];
      }
    }
    if (selection.fault && place.piece == 0 && counted != end - begin) {
      for (uint32_t i = begin; i < end; ++i) {
        if (!selection.counts(rows, selection.slots[i])) selection.leave_out(selection.slots[i]);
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

template <>
inline constexpr int kResidentBlocks<Pool> = 4;

}  // namespace hotrows::cuda
