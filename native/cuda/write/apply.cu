// This file implements the kernels that apply a prepared write to the rows. Each row changes once
// for each step, so no atomics are needed.
#include "cuda/write/thread_layout.cuh"
#include "cuda/write/write.h"

namespace hotrows::cuda {
namespace {

// `Put` is the kernel that stores rows in a float table. Each thread converts and stores one slice.
// If an id is repeated, its last row wins.
struct Put {
  static constexpr int kThreads = ThreadLayout::kThreads;
  ThreadLayout layout;

  __device__ void run(unsigned block) const {
    layout.visit_typed(block, [&](auto zero, auto n, Run run, uint32_t start, uint32_t slice) {
      put<decltype(zero), n()>(run.slot, layout.step.entries[start + run.length - 1], slice * n());
    });
  }

  template <class T, int N>
  __device__ __forceinline__ void put(int64_t slot, WriteEntry last, uint32_t column) const {
    with_type(last.dtype, [&](auto zero) {
      using From = decltype(zero);
      const auto slice = load<Pack<From, N>>(static_cast<const From*>(last.values) + column);
      store(layout.rows.row<T>(slot) + column, convert<T>(slice));
    });
  }
};

// `PutInt8` is the kernel that stores rows in an int8 table. A team of threads finds a row's
// minimum and maximum, and each thread then quantises four values at a time.
struct PutInt8 {
  static constexpr int kThreads = ThreadLayout::kThreads;
  ThreadLayout layout;

  __device__ void run(unsigned block) const {
    layout.visit(block, [&](Run run, uint32_t start, uint32_t member) {
      const WriteEntry last = layout.step.entries[start + run.length - 1];
      with_type(last.dtype, [&](auto zero) {
        put(static_cast<const decltype(zero)*>(last.values), layout.rows.at(run.slot), member);
      });
    });
  }

  template <class From>
  __device__ __forceinline__ void put(const From* values, std::byte* row, uint32_t member) const {
    const uint32_t dim = layout.rows.dim, team = layout.slices.per_row;
    float low = INFINITY, high = -INFINITY;
    for (uint32_t c = member; c < dim; c += team) {
      low = fminf(low, widen(values[c]));
      high = fmaxf(high, widen(values[c]));
    }
    low = layout.across_team(low, [](float a, float b) { return fminf(a, b); });
    high = layout.across_team(high, [](float a, float b) { return fmaxf(a, b); });
    const Int8Scale scale = Int8Scale::spanning(low, high);
    if (member == 0) store(row, scale);
    for (uint32_t first = 4 * member; first < padded_codes(dim); first += 4 * team) {
      Pack<uint8_t, 4> codes;
#pragma unroll
      for (int c = 0; c < 4; ++c)
        codes[c] = first + c < dim ? scale.code(widen(values[first + c])) : 0;
      store(codes_of(row) + first, codes);
    }
  }
};

// `Stepper` holds the code that the optimizer kernels share. Each kernel computes the root of a
// row's gradient tree and applies the step in one pass.
struct Stepper {
  static constexpr int kDepth = 4;
  ThreadLayout layout;
  StateView state;
  StepRule rule;
  uint32_t* saturation_flag;

  template <class T, int N>
  __device__ __forceinline__ Pack<float, N> gradient(Run run, uint32_t start, uint32_t column,
                                                     const Pack<T, N>& values,
                                                     unsigned& saturated) const {
    const uint32_t leaves = leaves_per_child(run.length);
    const Children children{
        layout.step.entries, layout.step.partials, layout.rows.dim, column, start, 0,
        leaves / kFanIn};
    // Most rows have a single gradient, so it is loaded separately from the unrolled loop for the
    // others.
    Pack<float, N> sum = children.add<N, 1>({}, 0, 1, saturated);
    if (run.length > 1)
      sum = children.add<N, kDepth>(sum, 1, (run.length - 1) / leaves + 1, saturated);
    if (rule.weight_decay) {
#pragma unroll
      for (int c = 0; c < N; ++c) sum[c] = decayed(rule, sum[c], values[c], saturated);
    }
    return sum;
  }

  // Moves a slice against `direction`, stores it, and reports whether any value saturated.
  template <class T, int N>
  __device__ __forceinline__ void move(Run run, uint32_t column, Pack<T, N> values,
                                       const Pack<float, N>& direction, unsigned saturated) const {
    const RowRandom random(
        rule.number,
        std::is_same_v<T, float> ? 0 : rule.id_mapping.id_at(layout.step.seeds[run.position]));
#pragma unroll
    for (int c = 0; c < N; ++c)
      values[c] =
          stored_value<T>(descended(rule, values[c], direction[c]), random, column + c, saturated);
    store(layout.rows.row<T>(run.slot) + column, values);
    if (saturated) *saturation_flag = 1;
  }
};

// `Update` is the kernel for SGD and Adagrad or, with `kAdam`, for Adam. Each thread updates one
// slice of a row and its state. Adam has its own instantiation, because its second moments need
// more registers.
template <bool kAdam>
struct Update {
  static constexpr int kThreads = ThreadLayout::kThreads;
  Stepper s;

  __device__ void run(unsigned block) const {
    s.layout.visit_typed(block, [&](auto zero, auto n, Run run, uint32_t start, uint32_t slice) {
      update<decltype(zero), n()>(run, start, slice * n());
    });
  }

  template <class T, int N>
  __device__ __forceinline__ void update(Run run, uint32_t start, uint32_t column) const {
    using Floats = Pack<float, N>;
    const bool has_state = kAdam || s.state.data;
    float* const state = s.state.at(run.slot) + column;
    const auto values = load<Pack<T, N>>(s.layout.rows.row<T>(run.slot) + column);
    Floats first = has_state ? load<Floats>(state) : Floats{};
    Floats second = kAdam ? load<Floats>(state + s.layout.rows.dim) : Floats{};
    unsigned saturated = 0;
    Floats direction = s.gradient(run, start, column, values, saturated);
    if (has_state) {
#pragma unroll
      for (int c = 0; c < N; ++c) {
        direction[c] = kAdam ? adam(s.rule, direction[c], first[c], second[c], saturated)
                             : adagrad(s.rule, direction[c], first[c], saturated);
      }
      store(state, first);
      if (kAdam) store(state + s.layout.rows.dim, second);
    }
    s.move(run, column, values, direction, saturated);
  }
};

// `UpdateRowwise` is the kernel for row-wise Adagrad, which keeps one state value for each row. A
// team of threads sums the row's squared gradients, and each thread then updates its own columns.
struct UpdateRowwise {
  static constexpr int kThreads = ThreadLayout::kThreads;
  static_assert(kSquareLanes == kWarp, "a team's threads are the lanes of the sum of squares");
  Stepper s;

  __device__ void run(unsigned block) const {
    s.layout.visit_typed(block, [&](auto zero, auto n, Run run, uint32_t start, uint32_t member) {
      update<decltype(zero), n()>(run, start, member);
    });
  }

  template <class T, int N>
  __device__ __forceinline__ void update(Run run, uint32_t start, uint32_t member) const {
    const uint32_t dim = s.layout.rows.dim, first = member * kSquareRun;
    const auto after = [](uint32_t column) {
      return column + N + ((column + N) % kSquareRun ? 0 : (kSquareLanes - 1) * kSquareRun);
    };
    unsigned saturated = 0;
    const auto add = [&](float a, float b) { return accumulate(a, b, saturated); };
    Pack<T, N> values;
    Pack<float, N> gradient;
    const auto fetch = [&](uint32_t column) {
      values = load<Pack<T, N>>(s.layout.rows.row<T>(run.slot) + column);
      gradient = s.gradient(run, start, column, values, saturated);
    };
    // Only the thread that will write the state reads it, which avoids a race.
    float state = member == 0 ? *s.state.at(run.slot) : 0.0f, squares = 0;
    for (uint32_t column = first; column < dim; column = after(column)) {
      fetch(column);
#pragma unroll
      for (int c = 0; c < N; ++c) squares = add(squares, gradient[c] * gradient[c]);
    }
    state = s.layout.across_team(state, add);
    squares = s.layout.across_team(squares, add);
    state = rowwise_state(state, squares, dim, saturated);
    if (member == 0) *s.state.at(run.slot) = state;
    for (uint32_t column = first; column < dim; column = after(column)) {
      // A thread with only one slice still has it in registers.
      if (after(first) < dim) fetch(column);
#pragma unroll
      for (int c = 0; c < N; ++c) gradient[c] = over_root(s.rule, gradient[c], state, saturated);
      s.move(run, column, values, gradient, saturated);
    }
  }
};

}  // namespace

template <>
inline constexpr int kResidentBlocks<Update<false>> = 10;

namespace {

void change_rows(const Wave& wave, const Prepared& prepared, cudaStream_t stream) {
  Launch<Put> puts(stream);
  Launch<PutInt8> int8_puts(stream);
  Launch<Update<false>> updates(stream);
  Launch<Update<true>> adam_updates(stream);
  Launch<UpdateRowwise> rowwise_updates(stream);
  for (const Step* step : wave) {
    if (step->kind == OpKind::kDelete) continue;
    const bool put = step->kind == OpKind::kPut;
    const bool in_teams = put ? step->table->shape().dtype == DType::kInt8
                              : step->rule.kind == OptimizerKind::kRowwiseAdagrad;
    const ThreadLayout layout = (in_teams ? ThreadLayout::in_teams : ThreadLayout::in_slices)(
        *step, prepared.steps[step->index]);
    const Stepper stepper{layout, step->table->state(), step->rule, step->saturated};
    // A thread does not wait for its stores, so it has several slices in flight on the bus.
    constexpr double kBusBytesPerThread = 64;
    const double bus_bytes = step->table->on_host() ? layout.threads() * kBusBytesPerThread : 0;
    const auto add = [&](auto& launch, const auto& task) {
      launch.add({task}, layout.threads(), bus_bytes);
    };
    if (put) {
      in_teams ? add(int8_puts, layout) : add(puts, layout);
    } else if (in_teams) {
      add(rowwise_updates, stepper);
    } else if (step->rule.kind == OptimizerKind::kAdam) {
      add(adam_updates, stepper);
    } else {
      add(updates, stepper);
    }
  }
  puts.go();
  int8_puts.go();
  updates.go();
  adam_updates.go();
  rowwise_updates.go();
}

}  // namespace

void apply(std::span<const Wave> waves, const Prepared& prepared, cudaStream_t stream) {
  for (const Wave& wave : waves) {
    change_keys(wave, &wave == waves.data(), prepared, stream);
    change_rows(wave, prepared, stream);
    write_through(wave, prepared, stream);
  }
}

void load_apply_kernels() {
  load_kernels<Put, PutInt8, Update<false>, Update<true>, UpdateRowwise>();
  load_key_kernels();
  load_cache_kernels();
}

}  // namespace hotrows::cuda
