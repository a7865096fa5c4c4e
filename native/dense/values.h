// This header defines the element types of dense arrays, and the conversions between them.
//
// Unlike the conversions for tables, these follow IEEE 754: an overflow gives an infinity, and NaN
// stays NaN.
#pragma once

#include <limits>

#include "base/numbers.h"

namespace hotrows::dense {

using Bool = uint8_t;  // A boolean array from another library may hold values other than 0 and 1.

template <class T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

// `Lifted<T>` is the type in which arithmetic on T is done. `lift` converts to it, and `lower`
// converts back.
template <class T>
using Lifted = std::conditional_t<kIsFloat<T>, float, T>;

template <class T>
HOTROWS_HOST_DEVICE Lifted<T> lift(T x) {
  if constexpr (kIsFloat<T>) {
    return widen(x);
  } else if constexpr (std::is_same_v<T, Bool>) {
    return x != 0;
  } else {
    return x;
  }
}

// Converts a value to the stored type T. Conversion to a float rounds to nearest. Conversion from a
// float to an integer truncates and saturates, and gives 0 for NaN.
template <class T, class From>
HOTROWS_HOST_DEVICE T lower(From value) {
  if constexpr (std::is_same_v<T, Bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<T> && std::is_floating_point_v<From>) {
    constexpr T kLowest = std::numeric_limits<T>::min();
    if (value >= -static_cast<From>(kLowest)) return std::numeric_limits<T>::max();
    return value > static_cast<From>(kLowest) ? static_cast<T>(value) : value < 0 ? kLowest : 0;
  } else if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value);
  } else {
    const float x = static_cast<float>(value);
    [[maybe_unused]] const uint32_t bits = bit_cast<uint32_t>(x);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {static_cast<uint16_t>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
#ifdef __CUDA_ARCH__
      return {__half_as_ushort(__float2half_rn(x))};
#else
      const uint32_t finite = narrow<Float16>(x).bits, magnitude = bits & 0x7fffffff;
      const uint32_t beyond = (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00) | (bits >> 16 & 0x8000);
      // 0x477ff000 is 65,520, the smallest value that rounds to infinity.
      return {static_cast<uint16_t>(magnitude < 0x477ff000 ? finite : beyond)};
#endif
    }
  }
}

// Calls f with a value of the C++ type that stores an array's dtype.
HOTROWS_NO_EXEC_CHECK
template <class F>
HOTROWS_HOST_DEVICE void with_any_type(DType t, F&& f) {
  if (is_float(t)) {
    with_type(t, f);
  } else if (t == DType::kInt32) {
    f(int32_t{});
  } else if (t == DType::kInt64) {
    f(int64_t{});
  } else {
    f(Bool{});
  }
}

// Calls f with an unsigned integer of `bytes` bytes, for ops that only move values.
template <class F>
void with_width(size_t bytes, F&& f) {
  if (bytes == 1) {
    f(uint8_t{});
  } else if (bytes == 2) {
    f(uint16_t{});
  } else if (bytes == 4) {
    f(uint32_t{});
  } else {
    f(uint64_t{});
  }
}

inline constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                    DType::kInt32,   DType::kInt64,   DType::kBool};

}  // namespace hotrows::dense
