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

  // Takes in the next kDepth ids, and returns how many counted. kAll is the lean way for when all
  // of them do, and does nothing if they do not.
  template <class T, int N, Kind kKind, bool kAll>
  __device__ __forceinline__ uint32_t add(uint32_t at, uint32_t end, uint32_t column,
                                          Pack<float, N>& result) const {
    const auto offset = [&](uint32_t d) { return kAll ? d : min(d, end - 1 - at); };
    int64_t slot[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) slot[d] = __ldg(selection.slots + at + offset(d));
    bool counts[kDepth], all = true;
#pragma unroll
    for (int d = 0; d < kDepth; ++d)
      all &= counts[d] = (offset(d) == d) & selection.counts(rows, slot[d]);
    if (kAll && !all) return 0;

    // No branches from here on, so that all the loads are in flight together. An id that does not
    // count reads slot 0 instead.
    Pack<T, N> piece[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      counts[d] |= kAll;
      piece[d] = load_once<Pack<T, N>>(rows.row<T>(counts[d] ? slot[d] : 0) + column);
    }
    uint32_t counted = 0;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      float weight = kKind == kWeighted ? __ldg(selection.weights + at + offset(d)) : 1.0f;
      if (!counts[d]) weight = 0;  // Rows are finite, so this adds nothing.
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float value = widen(piece[d][c]);
        if constexpr (kKind == kLargest) {
          result[c] = counts[d] & (result[c] < value) ? value : result[c];
        } else {
          result[c] += weight * value;
        }
      }
      counted += counts[d];
    }
    return counted;
  }

  template <class T, int N, Kind kKind>
  __device__ __forceinline__ void reduce(Place place) const {
    constexpr bool kMax = kKind == kLargest;
    const uint32_t begin = selection.begin(place.row), end = selection.begin(place.row + 1);
    const uint32_t column = place.piece * N;
    Pack<float, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) result[c] = kMax ? -INFINITY : 0.0f;
    uint32_t at = begin;
    while (end - at >= kDepth && add<T, N, kKind, true>(at, end, column, result)) at += kDepth;
    uint32_t counted = at - begin;
    for (; at < end; at += kDepth) counted += add<T, N, kKind, false>(at, end, column, result);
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
inline constexpr int kResidentBlocks<Pool> = 6;

}  // namespace hotrows::cuda
