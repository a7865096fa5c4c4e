// This file implements the changes to a single row on the CPU: initialising it, storing values in
// it and applying an optimizer step.
#include "cpu/write/write.h"

#include "base/vectorise.h"
#include "device/initial_rows.h"

namespace hotrows::cpu {
namespace {

// The shared optimizer functions take a saturation flag, which only a GPU reads or writes.
unsigned unused_flag;
// This is just under FLT_MAX, so that a rounding error cannot make an in-range value overflow in
// `take_step`.
constexpr float kNearlyLargest = 0x1.fffffcp127f;

// Adds scale * term to `sum`. With `first`, it ignores the old sum, which saves a pass to clear it.
HOTROWS_VECTORISED void add(float* __restrict sum, const float* __restrict term, float scale,
                            uint32_t dim, bool first) {
  if (first) {
    for (uint32_t c = 0; c < dim; ++c) sum[c] = accumulate(0.0f, scale * term[c], unused_flag);
  } else {
    for (uint32_t c = 0; c < dim; ++c) sum[c] = accumulate(sum[c], scale * term[c], unused_flag);
  }
}

// Sums gradients into `sum`, in the tree that device/optimizer.h describes. The rows after `sum`
// are scratch space.
void sum_gradients(const Item* items, uint32_t count, uint32_t dim, float* sum) {
  const uint32_t leaves = leaves_per_child(count);
  for (uint32_t at = 0; at < count; at += leaves) {
    if (leaves == 1) {
      const WriteEntry& entry = items[at].entry;
      add(sum, static_cast<const float*>(entry.values), entry.scale, dim, at == 0);
    } else {
      sum_gradients(items + at, std::min(leaves, count - at), dim, sum + dim);
      add(sum, sum + dim, 1.0f, dim, at == 0);
    }
  }
}

float sum_squares(const float* gradient, uint32_t dim) {
  float lanes[kSquareLanes] = {};
  for (uint32_t c = 0; c < dim; ++c) {
    float& lane = lanes[c / kSquareRun % kSquareLanes];
    lane = accumulate(lane, gradient[c] * gradient[c], unused_flag);
  }
  for (uint32_t left = kSquareLanes / 2; left; left /= 2) {
    for (uint32_t i = 0; i < left; ++i)
      lanes[i] = accumulate(lanes[2 * i], lanes[2 * i + 1], unused_flag);
  }
  return lanes[0];
}

// Updates the optimizer state, and replaces the gradient with the direction of the step.
void apply_optimizer(const StepRule rule, uint32_t dim, float* __restrict state,
                     float* __restrict gradient) {
  if (rule.kind == OptimizerKind::kAdagrad) {
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = adagrad(rule, gradient[c], state[c], unused_flag);
  } else if (rule.kind == OptimizerKind::kAdam) {
    float* second = state + dim;
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = adam(rule, gradient[c], state[c], second[c], unused_flag);
  } else if (rule.kind == OptimizerKind::kRowwiseAdagrad) {
    const float row_squares = sum_squares(gradient, dim);
    const float squares = *state = rowwise_state(*state, row_squares, dim, unused_flag);
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = over_root(rule, gradient[c], squares, unused_flag);
  }
}

HOTROWS_VECTORISED void take_step(const RowsView rows, const StepRule rule, int64_t slot,
                                  int64_t seed, float* state, float* __restrict gradient) {
  const RowRandom random(rule.number, rule.id_mapping.id_at(seed));
  with_type(rows.dtype, [&]<class T>(T) {
    T* __restrict row = rows.row<T>(slot);
    if (rule.weight_decay) {
      for (uint32_t c = 0; c < rows.dim; ++c)
        gradient[c] = decayed(rule, gradient[c], row[c], unused_flag);
    }
    apply_optimizer(rule, rows.dim, state, gradient);
    for (uint32_t c = 0; c < rows.dim; ++c) {
      const float value = descended(rule, row[c], gradient[c]);
      row[c] = stored_value<T>(value, random, c, unused_flag);
      // This product raises FE_OVERFLOW if the value is beyond T's range. It is stored only so that
      // the compiler keeps it.
      if constexpr (!std::is_same_v<T, float>)
        gradient[c] = value * (kNearlyLargest / largest(T{}));
    }
  });
}

template <class From>
void quantise(const From* __restrict values, uint32_t dim, std::byte* row) {
  float low = INFINITY, high = -INFINITY;
  for (uint32_t c = 0; c < dim; ++c) {
    low = std::min(low, widen(values[c]));
    high = std::max(high, widen(values[c]));
  }
  const Int8Scale scale = *reinterpret_cast<Int8Scale*>(row) = Int8Scale::spanning(low, high);
  uint8_t* __restrict codes = codes_of(row);
  for (uint32_t c = 0; c < dim; ++c) codes[c] = scale.code(widen(values[c]));
  std::fill(codes + dim, codes + padded_codes(dim), 0);
}

HOTROWS_VECTORISED void store(const RowsView rows, int64_t slot, const WriteEntry entry) {
  with_row_type(rows.dtype, [&]<class T>(T) {
    with_type(entry.dtype, [&]<class From>(From) {
      const From* __restrict values = static_cast<const From*>(entry.values);
      if constexpr (std::is_same_v<T, Int8>) {
        quantise(values, rows.dim, rows.at(slot));
      } else {
        T* __restrict row = rows.row<T>(slot);
        for (uint32_t c = 0; c < rows.dim; ++c) row[c] = narrow<T>(widen(values[c]));
      }
    });
  });
}

HOTROWS_VECTORISED void start(const RowsView rows, const Init init, int64_t slot, int64_t seed) {
  with_row_type(rows.dtype,
                [&]<class T>(T) { write_initial<T>(rows.at(slot), rows.dim, init, seed); });
}

}  // namespace

void start_row(const RowsView& rows, const Init& init, int64_t slot, int64_t seed) {
  start(rows, init, slot, seed);
}

void put_row(const RowsView& rows, int64_t slot, const WriteEntry& entry) {
  store(rows, slot, entry);
}

void update_row(const RowsView& rows, const StepRule& rule, int64_t slot, int64_t seed,
                float* state, std::span<const Item> items, float* sums) {
  sum_gradients(items.data(), items.size(), rows.dim, sums);
  take_step(rows, rule, slot, seed, state, sums);
}

}  // namespace hotrows::cpu
