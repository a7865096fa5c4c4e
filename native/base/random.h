// This header defines a counter-based random generator, and the initial values of rows that are
// made from it.
//
// Initial rows are part of the disk format (docs/numerics.md), so no change here may alter a
// result. The code uses only operations that IEEE 754 rounds exactly, because logf and sinf differ
// between libraries.
#pragma once

#include <random>

#include "base/numbers.h"

namespace hotrows {

inline constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// Scrambles the bits of x with SplitMix64's finaliser.
HOTROWS_HOST_DEVICE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Returns 64 unpredictable bits for a hash table's salt or an epoch.
inline uint64_t random_salt() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

// A `RowRandom` gives 64 random bits for each column of a row. The bits depend only on the seed,
// the key and the column, so threads can compute them in any order.
class RowRandom {
 public:
  HOTROWS_HOST_DEVICE RowRandom(uint64_t seed, uint64_t key)
      : state_(mix(mix(seed + kGolden) + key * kGolden)) {}
  HOTROWS_HOST_DEVICE uint64_t at(uint32_t column) const {
    return mix(state_ + (column + 1) * kGolden);
  }

 private:
  uint64_t state_;
};

// An `InitKind` is the distribution of a table's initial values.
enum class InitKind : uint8_t { kZeros, kNormal, kUniform };

// An `Init` describes how a table's rows are initialised.
struct Init {
  InitKind kind = InitKind::kZeros;
  float std = 0, low = 0, high = 0;
  uint64_t seed = 0;
};

// Returns ln(x) for x in (0, 1]. It writes x as m 2^n with m within a factor of sqrt(2) of 1, and
// sums the series of ln(m) = 2 atanh((m - 1) / (m + 1)).
HOTROWS_HOST_DEVICE float exact_log(float x) {
  constexpr int32_t kSqrtHalf = 0x3f3504f3;
  const int32_t shifted = bit_cast<int32_t>(x) - kSqrtHalf;
  const float m = bit_cast<float>((shifted & 0x7fffff) + kSqrtHalf);
  const float s = (m - 1) / (m + 1), q = s * s;
  const float series = 1 + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q * (1.0f / 9))));
  return static_cast<float>(shifted >> 23) * 0.693147182f + 2 * s * series;
}

// Returns sin(x) for x in [-pi/2, pi/2], from its Taylor series.
HOTROWS_HOST_DEVICE float exact_sin(float x) {
  const float q = x * x;
  const float tail = 1.0f / 5040 - q * (1.0f / 362880 - q * (1.0f / 39916800));
  return x * (1 - q * (1.0f / 6 - q * (1.0f / 120 - q * tail)));
}

// Returns a normal value by the Box-Muller transform. The angle covers only [-pi/2, pi/2], over
// which the sine has the same distribution as over the full circle.
HOTROWS_HOST_DEVICE float normal_value(const Init& init, uint64_t bits) {
  const float u = static_cast<float>(static_cast<int32_t>(bits >> 40) + 1) * 0x1p-24f;
  const int32_t odd = 2 * static_cast<int32_t>(bits & 0xffffff) - 0xffffff;
  const float angle = static_cast<float>(odd) * 0x1p-24f * 1.57079637f;
  return init.std * (sqrtf(-2 * exact_log(u)) * exact_sin(angle));
}

HOTROWS_HOST_DEVICE float uniform_value(const Init& init, uint64_t bits) {
  const double u = static_cast<int32_t>(bits >> 40) * 0x1p-24;
  return static_cast<float>(init.low + (static_cast<double>(init.high) - init.low) * u);
}

template <class T>
HOTROWS_HOST_DEVICE T initial_value(const Init& init, const RowRandom& random, uint32_t column) {
  if (init.kind == InitKind::kZeros) return T{};
  const uint64_t bits = random.at(column);
  return narrow<T>(init.kind == InitKind::kNormal ? normal_value(init, bits)
                                                  : uniform_value(init, bits));
}

}  // namespace hotrows
