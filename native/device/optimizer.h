// This header defines the arithmetic of an optimizer step, for both backends.
#pragma once

#include "device/shard.h"

namespace hotrows {

// An `OptimizerKind` is the algorithm with which a table applies gradients.
enum class OptimizerKind : uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam };

// A `StepRule` holds the parameters of one optimizer step on one table.
struct StepRule {
  uint64_t number;  // Steps count from 1. The number seeds the stochastic rounding of 16-bit rows.
  float lr, eps, weight_decay;
  float first_rate, second_rate;  // Adam's 1 - beta1 and 1 - beta2.
  OptimizerKind kind;
  // This maps a dense table's slot to its id, so that shards round exactly as one server does.
  Shard id_mapping = {};
};

// An `Optimizer` holds a table's optimizer settings.
struct Optimizer {
  OptimizerKind kind = OptimizerKind::kSgd;
  double lr = 0.01, lr_decay = 0, beta1 = 0, beta2 = 0;
  float initial_state = 0, eps = 0, weight_decay = 0;

  // Returns the number of state values for each row. Adam stores a row's first moments, and then
  // its second moments.
  uint32_t state_floats(uint32_t dim) const {
    if (kind == OptimizerKind::kSgd) return 0;
    if (kind == OptimizerKind::kRowwiseAdagrad) return 1;
    return kind == OptimizerKind::kAdam ? 2 * dim : dim;
  }

  StepRule rule(uint64_t number, double rate) const {
    rate /= 1 + (number - 1) * lr_decay;
    if (kind == OptimizerKind::kAdam) {
      rate = rate * std::sqrt(1 - std::pow(beta2, number)) / (1 - std::pow(beta1, number));
    }
    return {number,
            static_cast<float>(std::fmin(rate, FLT_MAX)),
            eps,
            weight_decay,
            static_cast<float>(1 - beta1),
            static_cast<float>(1 - beta2),
            kind};
  }
};

// A row's gradients are summed in a tree. In request order, they are the leaves of a tree with
// kFanIn children for each node, filled from the left, and a node adds its children from left to
// right. The shape depends only on the number of gradients, so slots, other rows and other requests
// cannot change a sum, and a GPU can still spread one hot row over many threads.
inline constexpr uint32_t kFanIn = 32;

// Returns the number of leaves under each full child of the root, in a tree of `count` leaves.
HOTROWS_HOST_DEVICE uint32_t leaves_per_child(uint32_t count) {
  uint32_t leaves = 1;
  while (uint64_t{leaves} * kFanIn < count) leaves *= kFanIn;
  return leaves;
}

// Adds with saturation, because two overflows of opposite sign would add up to NaN. Here and below,
// `saturated` is the flag that `saturate` sets.
HOTROWS_HOST_DEVICE float accumulate(float sum, float term, unsigned& saturated) {
  return saturate(sum + term, saturated);
}

// A step passes each element's summed gradient through `decayed` (weight decay), then through the
// optimizer's function, which updates the state and returns a direction, and finally through
// `descended` and `stored_value`.
template <class T>
HOTROWS_HOST_DEVICE float decayed(const StepRule& rule, float gradient, T value,
                                  unsigned& saturated) {
  return accumulate(gradient, rule.weight_decay * widen(value), saturated);
}

HOTROWS_HOST_DEVICE float over_root(const StepRule& rule, float numerator, float square,
                                    unsigned& saturated) {
  const float scale = sqrtf(square) + rule.eps;
  const float scaled = numerator / scale;
#ifdef __CUDA_ARCH__
  return saturate(scale > 0 ? scaled : 0.0f, saturated);  // A division by 0 must not set the flag.
#else
  // This order gives faster vector code on the host.
  const float held = saturate(scaled, saturated);
  return scale > 0 ? held : 0.0f;
#endif
}

HOTROWS_HOST_DEVICE float adagrad(const StepRule& rule, float gradient, float& squares,
                                  unsigned& saturated) {
  squares = accumulate(squares, gradient * gradient, saturated);
  return over_root(rule, gradient, squares, saturated);
}

HOTROWS_HOST_DEVICE float adam(const StepRule& rule, float gradient, float& first, float& second,
                               unsigned& saturated) {
  const float change = saturate(gradient - first, saturated);
  const float square = saturate(gradient * gradient, saturated);
  first = accumulate(first, change * rule.first_rate, saturated);
  second = accumulate(second, (square - second) * rule.second_rate, saturated);
  return over_root(rule, first, second, saturated);
}

// Row-wise Adagrad sums a row's squared gradients in the same order on both backends. Groups of
// kSquareRun columns go round-robin to kSquareLanes partial sums, and neighbouring sums are then
// added in pairs until one is left.
inline constexpr uint32_t kSquareLanes = 32, kSquareRun = 4;

HOTROWS_HOST_DEVICE float rowwise_state(float state, float squares, uint32_t dim,
                                        unsigned& saturated) {
  return accumulate(state, squares / static_cast<float>(dim), saturated);
}

template <class T>
HOTROWS_HOST_DEVICE float descended(const StepRule& rule, T value, float direction) {
  return widen(value) - rule.lr * direction;
}

// Converts an updated value to the row's dtype, with saturation and stochastic rounding.
template <class T>
HOTROWS_HOST_DEVICE T stored_value(float value, const RowRandom& random, uint32_t column,
                                   unsigned& saturated) {
  const auto bits = static_cast<uint32_t>(random.at(column) >> 32);
  return narrow_randomly<T>(saturate<T>(value, saturated), bits);
}

}  // namespace hotrows
