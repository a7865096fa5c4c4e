#include "cuda/apply.h"
#include "cuda/launch.cuh"
#include "cuda/sums.cuh"

namespace hotrows::cuda {
namespace {

constexpr uint64_t kManyPieces = 1 << 20;  // Enough to fill any GPU several times over.

// Threads spread over the pieces of every entry's row. Those at the start of a run do its work.
struct Target {
  static constexpr int kThreads = 128, kMostRounds = 4;
  RowsView rows;
  PreparedStep step;
  Pieces pieces;
  uint32_t count;
  // Pieces for each thread. With hot rows most entries start no run, and a large step would spend
  // its time on starting blocks that have nothing to do.
  uint32_t rounds;

  // Calls change(zero, width, run, run's start, column).
  template <class Change>
  __device__ __forceinline__ void visit(unsigned block, Change change) const {
    const uint64_t first = uint64_t{block} * rounds * kThreads + threadIdx.x;
    unsigned starts = 0;
#pragma unroll
    for (int round = 0; round < kMostRounds; ++round) {
      const uint64_t entry = pieces.place(first + round * kThreads).row;
      if (round < rounds && entry < count)
        starts |= (__ldg(&step.runs[entry].length) != 0) << round;
    }
    for (; starts; starts &= starts - 1) {
      const Place place = pieces.place(first + (__ffs(starts) - 1) * kThreads);
      const Run run = load_constant<Run>(step.runs + place.row);
      with_type(rows.dtype, [&](auto zero) {
        with_width<4>(step.width,
                      [&](auto n) { change(zero, n, run, place.row, place.piece * n()); });
      });
    }
  }
};

struct Put {
  static constexpr int kThreads = Target::kThreads;
  Target target;

  __device__ void run(unsigned block) const {
    target.visit(block, [&](auto zero, auto n, Run run, uint32_t start, uint32_t column) {
      put<decltype(zero), n()>(run.slot, target.step.entries[start + run.length - 1], column);
    });
  }

  template <class T, int N>
  __device__ __forceinline__ void put(int64_t slot, Entry last, uint32_t column) const {
    with_type(last.dtype, [&](auto zero) {
      using From = decltype(zero);
      const auto piece = load<Pack<From, N>>(static_cast<const From*>(last.values) + column);
      store(target.rows.row<T>(slot) + column, convert<T>(piece));
    });
  }
};

// The root of a row's sum, fused with its step.
struct Update {
  static constexpr int kThreads = Target::kThreads, kDepth = 4;
  Target target;
  float* state;
  StepRule rule;

  __device__ void run(unsigned block) const {
    target.visit(block, [&](auto zero, auto n, Run run, uint32_t start, uint32_t column) {
      update<decltype(zero), n()>(run, start, column);
    });
  }

  template <class T, int N>
  __device__ __forceinline__ void update(Run run, uint32_t start, uint32_t column) const {
    const PreparedStep& step = target.step;
    const size_t at = run.slot * target.rows.dim + column;
    T* row = static_cast<T*>(target.rows.data) + at;
    Pack<T, N> values = load<Pack<T, N>>(row);
    Pack<float, N> states = state ? load<Pack<float, N>>(state + at) : Pack<float, N>{};

    const uint32_t leaves = leaves_per_child(run.length);
    const Children children{step.entries,   step.partials, target.rows.dim, column, start, 0,
                            leaves / kFanIn};
    // Most rows have one gradient, and should not pay for loads that are there for the others.
    Pack<float, N> gradient = children.add<N, 1>({}, 0, 1);
    if (run.length > 1) {
      gradient = children.add<N, kDepth>(gradient, 1, (run.length - 1) / leaves + 1);
    }

    const RowRandom random(rule.number, std::is_same_v<T, float> ? 0 : step.keys[run.position]);
#pragma unroll
    for (int c = 0; c < N; ++c)
      values[c] = take_step(rule, values[c], states[c], gradient[c], random, column + c);
    store(row, values);
    if (state) store(state + at, states);
  }
};

}  // namespace

void apply(std::span<const Wave> waves, const Prepared& prepared, cudaStream_t stream) {
  Launch<Put> puts(stream);
  Launch<Update> updates(stream);
  for (const Wave& wave : waves) {
    for (const Step* step : wave) {
      const RowsView rows = step->table->rows();
      const PreparedStep& ready = prepared.steps[step->index];
      const Pieces pieces = Pieces::of(rows.dim / ready.width);
      const uint64_t total = uint64_t{step->count} * pieces.per_row;
      const uint32_t rounds = total < kManyPieces ? 1 : Target::kMostRounds;
      const Target target{rows, ready, pieces, step->count, rounds};
      const uint64_t threads = divide_up(total, rounds);
      if (step->kind == OpKind::kPut) {
        puts.add({target}, threads);
      } else {
        updates.add({target, step->table->state(), step->rule}, threads);
      }
    }
    puts.go();
    updates.go();
  }
}

void load_apply_kernels() { load_kernels<Put, Update>(); }

}  // namespace hotrows::cuda
