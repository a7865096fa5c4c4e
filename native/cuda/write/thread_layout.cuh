// This header defines how the threads that apply a step are assigned to its rows.
#pragma once

#include <bit>

#include "cuda/common/launch.cuh"
#include "cuda/write/gradient_sums.cuh"

namespace hotrows::cuda {

// A `ThreadLayout` assigns a group of threads to each of a step's sorted entries. The group whose
// entry starts a run changes that run's row, and the other groups do nothing.
struct ThreadLayout {
  static constexpr int kThreads = 128, kMaxRounds = 4;
  RowsView rows;
  PreparedStep step;
  RowSlices slices;
  uint32_t count;
  // The number of slices that each thread visits. With hot rows most entries start no run, so with
  // one slice each a large step would spend its time starting idle blocks.
  uint32_t rounds;

  static ThreadLayout of(const Step& step, const PreparedStep& ready, uint32_t slices_per_row) {
    constexpr uint64_t kManySlices = 1 << 20;  // This fills any GPU several times over.
    const uint32_t rounds = uint64_t{step.count} * slices_per_row < kManySlices ? 1 : kMaxRounds;
    return {step.table->rows(), ready, RowSlices::of(slices_per_row), step.count, rounds};
  }
  // Returns a layout with one thread for each slice of a row.
  static ThreadLayout in_slices(const Step& step, const PreparedStep& ready) {
    return of(step, ready, step.table->shape().dim / ready.width);
  }
  // Returns a layout with a team for each row, for work that needs the whole row. A team is a
  // power-of-two number of threads within one warp.
  static ThreadLayout in_teams(const Step& step, const PreparedStep& ready) {
    const uint32_t runs = divide_up(step.table->shape().dim, kSquareRun);
    return of(step, ready, std::min(std::bit_ceil(runs), kWarp));
  }
  uint64_t threads() const { return divide_up(uint64_t{count} * slices.per_row, rounds); }

  // Calls change(run, index of the run's first entry, n) for each run that this thread works on. n
  // is the number of the thread's slice, or the thread's rank in its team.
  template <class Change>
  __device__ __forceinline__ void visit(unsigned block, Change change) const {
    const uint64_t first = uint64_t{block} * rounds * kThreads + threadIdx.x;
    unsigned starts = 0;
#pragma unroll
    for (int round = 0; round < kMaxRounds; ++round) {
      const uint64_t entry = slices.locate(first + round * kThreads).row;
      if (round < rounds && entry < count)
        starts |= (__ldg(&step.runs[entry].length) != 0) << round;
    }
    for (; starts; starts &= starts - 1) {
      const SlicePosition where = slices.locate(first + (__ffs(starts) - 1) * kThreads);
      change(load_constant<Run>(step.runs + where.row), where.row, where.slice);
    }
  }

  // Works like `visit`, but first passes `change` a value of the rows' type and the slice width as
  // a constant.
  template <class Change>
  __device__ __forceinline__ void visit_typed(unsigned block, Change change) const {
    visit(block, [&](Run run, uint32_t start, uint32_t slice) {
      with_type(rows.dtype, [&](auto zero) {
        with_width<4>(step.width, [&](auto n) { change(zero, n, run, start, slice); });
      });
    });
  }

  // Combines the values of a team's threads pairwise, starting with neighbours, and returns the
  // result to all of them.
  template <class Join>
  __device__ __forceinline__ float across_team(float value, Join join) const {
    const unsigned size = slices.per_row;
    const unsigned team = kAllLanes >> (kWarp - size) << (threadIdx.x % kWarp & -size);
    for (unsigned apart = 1; apart < size; apart *= 2) {
      value = join(value, __shfl_xor_sync(team, value, apart));
    }
    return value;
  }
};

}  // namespace hotrows::cuda
