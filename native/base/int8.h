// This header defines the int8 row format for both backends. A row is an `Int8Scale`, then an 8-bit
// code for each value, then zeros up to a multiple of 8 bytes.
#pragma once

#include "base/numbers.h"

namespace hotrows {

// `Int8` is the type that selects the int8 row format in templates.
struct Int8 {
  uint8_t code;
};

// This limit keeps the difference of any two values finite.
inline constexpr float kLargestInt8Value = 0x1p126f;

// An `Int8Scale` converts between a row's codes and its values: value = code * step + offset.
struct alignas(8) Int8Scale {
  float step, offset;

  // Returns the scale whose codes cover [low, high]. Adding 0 turns -0 into +0, so the result does
  // not depend on which zero the search for the minimum and maximum met first.
  HOTROWS_HOST_DEVICE static Int8Scale spanning(float low, float high) {
    return {((high + 0.0f) - (low + 0.0f)) / 255, low + 0.0f};
  }
  HOTROWS_HOST_DEVICE uint8_t code(float value) const {
    const float nearest = step > 0 ? (value - offset) / step + 0.5f : 0.0f;
    return static_cast<int32_t>(nearest < 0 ? 0.0f : nearest < 255 ? nearest : 255.0f);
  }
  HOTROWS_HOST_DEVICE float value(float code) const { return code * step + offset; }
};

HOTROWS_HOST_DEVICE uint32_t padded_codes(uint32_t dim) { return (dim + 7) / 8 * 8; }

HOTROWS_HOST_DEVICE uint8_t* codes_of(std::byte* row) {
  return reinterpret_cast<uint8_t*>(row + sizeof(Int8Scale));
}

#ifdef __CUDACC__
// Returns code `i` (0 to 3) of four packed codes as a float. The code is placed in the lowest bits
// of the float 2^23, which is then subtracted: a GPU converts integers far more slowly than it
// adds.
__device__ __forceinline__ float unpack_code(uint32_t codes, int i) {
  return __uint_as_float(__byte_perm(codes, 0x4b000000, 0x7440 + i)) - 0x1p23f;
}
#endif

// Works like `with_type`, but for any dtype that a table can have, including int8.
HOTROWS_NO_EXEC_CHECK
template <class F>
HOTROWS_HOST_DEVICE void with_row_type(DType t, F&& f) {
  if (t == DType::kInt8) {
    f(Int8{});
  } else {
    with_type(t, f);
  }
}

}  // namespace hotrows
