// The arithmetic of an optimizer step, shared by both backends.
#pragma once

#include "core/random.h"

namespace hotrows {

enum class OptimizerKind : uint8_t { kSgd, kAdagrad };

struct Optimizer {
  OptimizerKind kind = OptimizerKind::kSgd;
  double lr = 0.01, lr_decay = 0;
  float initial_state = 0, eps = 0;

  bool has_state() const { return kind == OptimizerKind::kAdagrad; }
};

// One step of one table.
struct StepRule {
  uint64_t number;  // From 1. Seeds the rounding of 16-bit rows.
  float lr, eps;
  OptimizerKind kind;
};

// A row's gradients, in request order, are the leaves of a tree with this many children a node,
// filled from the left; a node adds its children from left to right. The shape depends on their
// number alone, so neither slots nor other rows nor other requests can change a sum, and a GPU can
// still spread one hot row over many threads.
inline constexpr uint32_t kFanIn = 32;

// How many of `count` leaves lie under each child of the root.
HOTROWS_SHARED uint32_t leaves_per_child(uint32_t count) {
  uint32_t leaves = 1;
  while (uint64_t{leaves} * kFanIn < count) leaves *= kFanIn;
  return leaves;
}

// Saturates, or two overflows of opposite sign would add up to NaN.
HOTROWS_SHARED float accumulate(float sum, float term) { return saturate(sum + term); }

// Returns the new value of one element, and moves `state` if the optimizer has any.
template <class T>
HOTROWS_SHARED T take_step(const StepRule& rule, T value, float& state, float gradient,
                           const RowRandom& random, uint32_t column) {
  if (rule.kind == OptimizerKind::kAdagrad) {
    state = accumulate(state, gradient * gradient);
    const float scale = sqrtf(state) + rule.eps;
    const float scaled = gradient / scale;
    gradient = scale > 0 ? scaled : 0.0f;
  }
  const float moved = widen(value) - rule.lr * gradient;
  return narrow_randomly<T>(moved, static_cast<uint32_t>(random.at(column) >> 32));
}

}  // namespace hotrows
