// This header lets the CPU backend read a stored row of any dtype as float32.
#pragma once

#include "base/int8.h"
#include "base/numbers.h"

namespace hotrows::cpu {

// A `Row` gives the values of a stored row as float32.
template <class T>
struct Row {
  const T* __restrict values;

  explicit Row(const std::byte* row) : values(reinterpret_cast<const T*>(row)) {}
  float operator[](uint32_t column) const { return widen(values[column]); }
};

// This specialisation decodes an int8 row.
template <>
struct Row<Int8> {
  const Int8Scale scale;
  const uint8_t* __restrict codes;

  explicit Row(const std::byte* row)
      : scale(*reinterpret_cast<const Int8Scale*>(row)),
        codes(reinterpret_cast<const uint8_t*>(row + sizeof(Int8Scale))) {}
  float operator[](uint32_t column) const { return scale.value(codes[column]); }
};

// Converts a row of `dim` values of type T to float32.
template <class T>
void widen_row(const std::byte* stored, uint32_t dim, float* __restrict out) {
  const Row<T> row(stored);
  for (uint32_t c = 0; c < dim; ++c) out[c] = row[c];
}

}  // namespace hotrows::cpu
