#pragma once

#include "base/int8.h"
#include "base/numbers.h"

namespace hotrows::cpu {

// A stored row, as float32.
template <class T>
struct Row {
  const T* __restrict values;

  explicit Row(const std::byte* row) : values(reinterpret_cast<const T*>(row)) {}
  float operator[](uint32_t column) const { return widen(values[column]); }
};

template <>
struct Row<Int8> {
  const Int8Scale scale;
  const uint8_t* __restrict codes;

  explicit Row(const std::byte* row)
      : scale(*reinterpret_cast<const Int8Scale*>(row)),
        codes(reinterpret_cast<const uint8_t*>(row + sizeof(Int8Scale))) {}
  float operator[](uint32_t column) const { return scale.value(codes[column]); }
};

}  // namespace hotrows::cpu
