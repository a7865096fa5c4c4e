#include "cpu/step.h"

#include "core/initial.h"
#include "core/vectorise.h"

namespace hotrows::cpu {
namespace {

HOTROWS_VECTORISED void add(float* __restrict sum, const float* __restrict term, float scale,
                            uint32_t dim) {
  unsigned unused = 0;  // A float32 that saturates raises FE_OVERFLOW instead.
  for (uint32_t c = 0; c < dim; ++c) sum[c] = accumulate(sum[c], scale * term[c], unused);
}

// Sums gradients into `sum`, in the tree of core/optimizer.h. The rows after `sum` are scratch.
void sum_gradients(const Item* items, uint32_t count, uint32_t dim, float* sum) {
  std::fill_n(sum, dim, 0.0f);
  const uint32_t leaves = leaves_per_child(count);
  for (uint32_t at = 0; at < count; at += leaves) {
    if (leaves == 1) {
      add(sum, static_cast<const float*>(items[at].entry.values), items[at].entry.scale, dim);
    } else {
      sum_gradients(items + at, std::min(leaves, count - at), dim, sum + dim);
      add(sum, sum + dim, 1.0f, dim);
    }
  }
}

float sum_squares(const float* gradient, uint32_t dim, unsigned& saturated) {
  float lanes[kSquareLanes] = {};
  for (uint32_t c = 0; c < dim; ++c) {
    float& lane = lanes[c / kSquareRun % kSquareLanes];
    lane = accumulate(lane, gradient[c] * gradient[c], saturated);
  }
  for (uint32_t left = kSquareLanes / 2; left; left /= 2) {
    for (uint32_t i = 0; i < left; ++i)
      lanes[i] = accumulate(lanes[2 * i], lanes[2 * i + 1], saturated);
  }
  return lanes[0];
}

// Turns a gradient into the direction of its step.
void steer(const StepRule rule, uint32_t dim, float* __restrict state, float* __restrict gradient,
           unsigned& saturated) {
  if (rule.kind == OptimizerKind::kAdagrad) {
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = adagrad(rule, gradient[c], state[c], saturated);
  } else if (rule.kind == OptimizerKind::kAdam) {
    float* second = state + dim;
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = adam(rule, gradient[c], state[c], second[c], saturated);
  } else if (rule.kind == OptimizerKind::kRowwiseAdagrad) {
    const float row_squares = sum_squares(gradient, dim, saturated);
    const float squares = *state = rowwise_state(*state, row_squares, dim, saturated);
    for (uint32_t c = 0; c < dim; ++c)
      gradient[c] = over_root(rule, gradient[c], squares, saturated);
  }
}

HOTROWS_VECTORISED bool take_step(const RowsView rows, const StepRule rule, int64_t slot,
                                  int64_t seed, float* state, float* __restrict gradient) {
  const RowRandom random(rule.number, rule.spread.id_at(seed));
  unsigned saturated = 0;
  with_type(rows.dtype, [&]<class T>(T) {
    T* __restrict row = rows.row<T>(slot);
    if (rule.weight_decay) {
      for (uint32_t c = 0; c < rows.dim; ++c)
        gradient[c] = decayed(rule, gradient[c], row[c], saturated);
    }
    steer(rule, rows.dim, state, gradient, saturated);
    for (uint32_t c = 0; c < rows.dim; ++c)
      row[c] = descend(rule, row[c], gradient[c], random, c, saturated);
  });
  return saturated;
}

template <class From>
void quantise(const From* __restrict values, uint32_t dim, std::byte* row) {
  float low = INFINITY, high = -INFINITY;
  for (uint32_t c = 0; c < dim; ++c) {
    low = std::min(low, widen(values[c]));
    high = std::max(high, widen(values[c]));
  }
  const Scale scale = *reinterpret_cast<Scale*>(row) = Scale::spanning(low, high);
  uint8_t* __restrict codes = codes_of(row);
  for (uint32_t c = 0; c < dim; ++c) codes[c] = scale.code(widen(values[c]));
  std::fill(codes + dim, codes + padded_codes(dim), 0);
}

HOTROWS_VECTORISED void store(const RowsView rows, int64_t slot, const Entry entry) {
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

void put_row(const RowsView& rows, int64_t slot, const Entry& entry) { store(rows, slot, entry); }

bool update_row(const RowsView& rows, const StepRule& rule, int64_t slot, float* state,
                std::span<const Item> items, float* sums) {
  sum_gradients(items.data(), items.size(), rows.dim, sums);
  return take_step(rows, rule, slot, items[0].seed, state, sums);
}

}  // namespace hotrows::cpu
