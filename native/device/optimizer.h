// The arithmetic of an optimizer step, shared by both backends.
#pragma once

#include "device/shard.h"

namespace hotrows {

enum class OptimizerKind : uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam };

// One step of one table.
struct StepRule {
  uint64_t number;  // From 1. Seeds the rounding of 16-bit rows.
  float lr, eps, weight_decay;
  float first_rate, second_rate;  // Adam's: one less each beta.
  OptimizerKind kind;
  Shard id_mapping =
      {};  // From a dense table's slot to its id, so that shards round as one server does.
};

struct Optimizer {
  OptimizerKind kind = OptimizerKind::kSgd;
  double lr = 0.01, lr_decay = 0, beta1 = 0, beta2 = 0;
  float initial_state = 0, eps = 0, weight_decay = 0;

  // For each row. Adam has all its first moments, then all its second.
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

// A row's gradients, in request order, are the leaves of a tree with this many children a node,
// filled from the left; a node adds its children from left to right. The shape depends on their
// number alone, so neither slots nor other rows nor other requests can change a sum, and a GPU can
// still spread one hot row over many threads.
inline constexpr uint32_t kFanIn = 32;

// How many of `count` leaves lie under each child of the root.
HOTROWS_HOST_DEVICE uint32_t leaves_per_child(uint32_t count) {
  uint32_t leaves = 1;
  while (uint64_t{leaves} * kFanIn < count) leaves *= kFanIn;
  return leaves;
}

// Saturates, or two overflows of opposite sign would add up to NaN. Here and below, `saturated` is
// as in `saturate`.
HOTROWS_HOST_DEVICE float accumulate(float sum, float term, unsigned& saturated) {
  return saturate(sum + term, saturated);
}

// A step takes each element's summed gradient through `decayed`, then through its optimizer's
// function, which moves the state and returns a direction, and ends with `descended` and
// `stored_value`.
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
  const float held = saturate(scaled, saturated);  // The host's vector code is quicker this way.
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

// Row-wise Adagrad adds a row's squares in kSquareLanes sums, which take turns at kSquareRun
// columns each. Neighbouring sums are then added in pairs, until one is left.
inline constexpr uint32_t kSquareLanes = 32, kSquareRun = 4;

HOTROWS_HOST_DEVICE float rowwise_state(float state, float squares, uint32_t dim,
                                        unsigned& saturated) {
  return accumulate(state, squares / static_cast<float>(dim), saturated);
}

template <class T>
HOTROWS_HOST_DEVICE float descended(const StepRule& rule, T value, float direction) {
  return widen(value) - rule.lr * direction;
}

// Returns what a row stores for a value that has descended.
template <class T>
HOTROWS_HOST_DEVICE T stored_value(float value, const RowRandom& random, uint32_t column,
                                   unsigned& saturated) {
  const auto bits = static_cast<uint32_t>(random.at(column) >> 32);
  return narrow_randomly<T>(saturate<T>(value, saturated), bits);
}

}  // namespace hotrows
