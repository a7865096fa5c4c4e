// This header defines the scalar maths of the elementwise ops, for both backends.
#pragma once

#include "dense/values.h"

namespace hotrows::dense::math {

#ifdef __CUDA_ARCH__
HOTROWS_HOST_DEVICE float exp(float x) { return expf(x); }
HOTROWS_HOST_DEVICE float log(float x) { return logf(x); }
HOTROWS_HOST_DEVICE float tanh(float x) { return tanhf(x); }
#else
// The host has its own exp, log and tanh, because the C library's cannot be vectorised. They are
// accurate to 3 units in the last place.

// ln 2 is split in two parts. The first has so few bits that multiples of it are exact.
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Returns e^r - 1, where x = n ln 2 + r.
HOTROWS_HOST_DEVICE float reduced_expm1(float x, int32_t& n) {
  const float shifted = x * 1.44269504f + 0x1.8p23f;  // The addition rounds to an integer.
  n = static_cast<int32_t>(bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(0x1.8p23f));
  const float whole = shifted - 0x1.8p23f, r = x - whole * kLn2High - whole * kLn2Low;
  const float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
  return r + r * r * (0.5f + r * (1 / 6.0f + r * tail));
}

HOTROWS_HOST_DEVICE float power_of_two(int32_t n) { return bit_cast<float>((n + 127u) << 23); }

HOTROWS_HOST_DEVICE float exp(float x) {
  int32_t n;
  const float near_one = 1 + reduced_expm1(x > 89 ? 89 : x < -104 ? -104 : x, n);
  // The scaling takes two steps, because 2^n may be outside float's range.
  return near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

HOTROWS_HOST_DEVICE float tanh(float x) {
  int32_t n;
  const float part = reduced_expm1(fabsf(x) > 10 ? 20 : 2 * fabsf(x), n);
  const float expm1 = part * power_of_two(n) + (power_of_two(n) - 1);
  return copysignf(expm1 / (expm1 + 2), x);
}

HOTROWS_HOST_DEVICE float log(float x) {
  const bool subnormal = x < FLT_MIN;
  const uint32_t bits = bit_cast<uint32_t>(subnormal ? x * 0x1p23f : x);
  // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and of 2.
  const int32_t exponent = static_cast<int32_t>(bits - 0x3f3504f3u) >> 23;
  const float f = bit_cast<float>(bits - (static_cast<uint32_t>(exponent) << 23)) - 1;
  const float n = static_cast<float>(exponent - (subnormal ? 23 : 0));
  const float s = f / (2 + f), z = s * s;  // ln(1 + f) = 2 atanh(s)
  const float series = z * (2 / 3.0f + z * (2 / 5.0f + z * (2 / 7.0f + z * (2 / 9.0f))));
  const float finite = n * kLn2High + (f - (s * (f - series) - n * kLn2Low));
  const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return ((x > 0) & (x < INFINITY)) ? finite : special;
}
#endif

HOTROWS_HOST_DEVICE float relu(float x) { return x < 0 ? 0 : x; }
HOTROWS_HOST_DEVICE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
HOTROWS_HOST_DEVICE float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
HOTROWS_HOST_DEVICE float gelu_tanh(float x) {
  return 0.5f * x * (1 + tanh(0.79788456f * (x + 0.044715f * x * x * x)));
}

// Converts an integer to unsigned, because integer ops must wrap and signed overflow is undefined.
template <class T>
HOTROWS_HOST_DEVICE auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else {
    return static_cast<std::make_unsigned_t<T>>(x);
  }
}

// Integer division truncates, and gives 0 for a divisor of 0.
template <class T>
HOTROWS_HOST_DEVICE T divide(T a, T b) {
  if constexpr (!kIsFloat<T>) {
    if (b == 0 || b == T(-1)) return wrapping(a) * wrapping(b);  // Dividing by these could trap.
  }
  return a / b;
}

template <class T>
HOTROWS_HOST_DEVICE T power(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return powf(base, exponent);
  } else {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    auto result = wrapping(T{1}), square = wrapping(base);
    for (auto bits = wrapping(exponent); bits; bits >>= 1, square *= square) {
      if (bits & 1) result *= square;
    }
    return result;
  }
}

// Both functions return NaN if either argument is NaN.
template <class T>
HOTROWS_HOST_DEVICE T maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}
template <class T>
HOTROWS_HOST_DEVICE T minimum(T a, T b) {
  return ((a < b) | (a != a)) ? a : b;
}

}  // namespace hotrows::dense::math
