// Counter-based random bits, and the initial rows made from them.
//
// Initial rows are part of the format (docs/numerics.md), so nothing here may change a result. They
// use only operations that IEEE 754 rounds exactly: logf and sinf differ between libraries.
#pragma once

#include <random>

#include "base/numbers.h"

namespace hotrows {

inline constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// SplitMix64's finaliser.
HOTROWS_HOST_DEVICE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Returns 64 unpredictable bits with which to salt a hash table.
inline uint64_t random_salt() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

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

enum class InitKind : uint8_t { kZeros, kNormal, kUniform };

struct Init {
  InitKind kind = InitKind::kZeros;
  float std = 0, low = 0, high = 0;
  uint64_t seed = 0;
};

// ln(x) for x in (0, 1], by the series of 2 atanh((m - 1) / (m + 1)) with m within sqrt(2) of 1.
HOTROWS_HOST_DEVICE float exact_log(float x) {
  constexpr int32_t kSqrtHalf = 0x3f3504f3;
  const int32_t shifted = bit_cast<int32_t>(x) - kSqrtHalf;
  const float m = bit_cast<float>((shifted & 0x7fffff) + kSqrtHalf);
  const float s = (m - 1) / (m + 1), q = s * s;
  const float series = 1 + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q * (1.0f / 9))));
  return static_cast<float>(shifted >> 23) * 0.693147182f + 2 * s * series;
}

// sin(x) for x in [-pi/2, pi/2], by its Taylor series.
HOTROWS_HOST_DEVICE float exact_sin(float x) {
  const float q = x * x;
  const float tail = 1.0f / 5040 - q * (1.0f / 362880 - q * (1.0f / 39916800));
  return x * (1 - q * (1.0f / 6 - q * (1.0f / 120 - q * tail)));
}

// Box and Muller's transform. The sine is as likely over a half turn as over a whole one.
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
