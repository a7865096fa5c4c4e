// This header defines the dtypes and the conversions between them, for both backends.
//
// The build forbids fused multiply-adds, so this code and everything built on it gives the same
// bits on a CPU and on a GPU. The host versions have no branches, so that they vectorise.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define HOTROWS_HOST_DEVICE __host__ __device__ __forceinline__
// Put this before a host-and-device template whose callback may be host-only or device-only.
#define HOTROWS_NO_EXEC_CHECK _Pragma("nv_exec_check_disable")
#else
#define HOTROWS_HOST_DEVICE inline
#define HOTROWS_NO_EXEC_CHECK
#endif

namespace hotrows {

// A `DType` is the type of a tensor's elements. The numbers match the proto's.
enum class DType : uint8_t {
  kUnset,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kUInt32,
  kUInt64,
  kInt8,    // Only tables have this dtype.
  kString,  // Only ids have this dtype.
  kBool,    // Only dense arrays have this dtype.
};

HOTROWS_HOST_DEVICE bool is_float(DType t) { return t >= DType::kFloat32 && t <= DType::kBFloat16; }

HOTROWS_HOST_DEVICE int size_of(DType t) {
  if (t == DType::kFloat16 || t == DType::kBFloat16) return 2;
  if (t == DType::kInt8 || t == DType::kBool) return 1;
  return t == DType::kInt64 || t == DType::kUInt64 ? 8 : 4;
}

inline const char* name_of(DType t) {
  constexpr const char* kNames[] = {"unset",  "float32", "float16", "bfloat16", "int32", "int64",
                                    "uint32", "uint64",  "int8",    "string",   "bool"};
  return kNames[static_cast<int>(t)];
}

// A `Float16` holds the bits of an IEEE 754 half-precision number.
struct Float16 {
  uint16_t bits;
};
// A `BFloat16` holds the upper 16 bits of a float32.
struct BFloat16 {
  uint16_t bits;
};

// Calls f with a value of the C++ type that stores a float dtype.
HOTROWS_NO_EXEC_CHECK
template <class F>
HOTROWS_HOST_DEVICE void with_type(DType t, F&& f) {
  if (t == DType::kFloat32) {
    f(float{});
  } else if (t == DType::kFloat16) {
    f(Float16{});
  } else {
    f(BFloat16{});
  }
}

template <class To, class From>
HOTROWS_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

HOTROWS_HOST_DEVICE float largest(float) { return FLT_MAX; }
HOTROWS_HOST_DEVICE float largest(Float16) { return 65504.0f; }
HOTROWS_HOST_DEVICE float largest(BFloat16) { return 0x1.fep127f; }

inline float largest(DType t) {
  float most = 0;
  with_type(t, [&](auto zero) { most = largest(zero); });
  return most;
}

// Clamps x, which must not be NaN, to T's finite range.
template <class T = float>
HOTROWS_HOST_DEVICE float saturate(float x) {
  const float most = largest(T{});
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(x, -most), most);
#else
  x = x < most ? x : most;
  return x > -most ? x : -most;
#endif
}

HOTROWS_HOST_DEVICE float widen(float x) { return x; }
HOTROWS_HOST_DEVICE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
HOTROWS_HOST_DEVICE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  // Subnormals are converted through an integer, so they are read correctly even if the host
  // flushes subnormals to zero.
  const int32_t magnitude = x.bits & 0x7fff;
  const uint32_t small = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  return bit_cast<float>((magnitude < 0x400 ? small : normal) | (x.bits & 0x8000u) << 16);
#endif
}

// Rounds x, which is within T's range, to the nearest T, with ties to even.
template <class T>
HOTROWS_HOST_DEVICE T round_to(float x) {
  [[maybe_unused]] const uint32_t bits = bit_cast<uint32_t>(x);
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(x))};
#else
    const uint32_t magnitude = bits & 0x7fffffff;
    // A float32 near 0.5 has the spacing of a subnormal float16, so the addition does the rounding.
    const uint32_t small = bit_cast<uint32_t>(fabsf(x) + 0.5f) - (126u << 23);
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return {
        static_cast<uint16_t>((magnitude < 113u << 23 ? small : normal) | (bits >> 16 & 0x8000))};
#endif
  }
}

// Rounds any x to the nearest T, after clamping it to T's finite range.
template <class T>
HOTROWS_HOST_DEVICE T narrow(float x) {
  return round_to<T>(saturate<T>(x));
}

// Rounds x, which is within T's range, stochastically: to one of the two nearest Ts, with the
// nearer one more likely. Rounding to nearest would lose every update smaller than half a 16-bit
// step.
template <class T>
HOTROWS_HOST_DEVICE T narrow_randomly(float x, [[maybe_unused]] uint32_t random) {
  [[maybe_unused]] const uint32_t bits = bit_cast<uint32_t>(x);
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>((bits + (random >> 16)) >> 16)};
  } else {
    const uint32_t magnitude = bits & 0x7fffffff;
    const bool subnormal = magnitude < 113u << 23;
    // `small` and `fixed` hold the float16's bits in fixed point, with 13 bits of fraction.
    const uint32_t small = static_cast<int32_t>((subnormal ? fabsf(x) : 0.0f) * 0x1p37f);
    const uint32_t fixed = subnormal ? small : magnitude - (112u << 23);
    return {static_cast<uint16_t>((fixed + (random >> 19)) >> 13 | (bits >> 16 & 0x8000))};
  }
}

// Returns whether |x| <= most, which is false for NaN.
template <class T>
HOTROWS_HOST_DEVICE bool within(T x, float most) {
  return fabsf(widen(x)) <= most;
}

// Works like `saturate` above, and on a GPU also makes `saturated` nonzero if x was clamped. On the
// host, that would slow an update by a quarter or more, so the CPU backend reads the processor's
// FE_OVERFLOW flag instead.
template <class T = float>
HOTROWS_HOST_DEVICE float saturate(float x, [[maybe_unused]] unsigned& saturated) {
  const float held = saturate<T>(x);
#ifdef __CUDA_ARCH__
  saturated |= bit_cast<uint32_t>(x) ^ bit_cast<uint32_t>(held);
#endif
  return held;
}

// Converts a value for a lookup's reply. A value beyond T's range sets `overflowed` and becomes an
// infinity, which is unambiguous because no table holds infinities.
template <class T>
HOTROWS_HOST_DEVICE T narrow_for_lookup(float x, [[maybe_unused]] unsigned& overflowed) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    constexpr uint16_t kInfinity = std::is_same_v<T, Float16> ? 0x7c00 : 0x7f80;
    const bool fits = within(x, largest(T{}));
    const uint16_t bits = round_to<T>(x).bits;
    overflowed |= !fits;
    return {fits ? bits : kInfinity};
  }
}

// Returns the largest power of two, up to `most`, that divides a number or an address.
HOTROWS_HOST_DEVICE uint64_t alignment_of(uint64_t value, uint64_t most) {
  value |= most;
  return value & -value;
}
inline uint64_t alignment_of(const void* address, uint64_t most) {
  return alignment_of(reinterpret_cast<uintptr_t>(address), most);
}

}  // namespace hotrows
