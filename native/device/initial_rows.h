// This header computes initial rows in each table dtype, for both backends.
#pragma once

#include "base/random.h"
#include "device/views.h"

namespace hotrows {

// Returns the scale of an initial int8 row. It covers every value that `init` can produce, so that
// each column can be computed without the rest of its row.
HOTROWS_HOST_DEVICE Int8Scale initial_scale(const Init& init) {
  constexpr float kMaxDeviations = 5.77f;
  if (init.kind != InitKind::kNormal) return Int8Scale::spanning(init.low, init.high);
  const float reach = kMaxDeviations * init.std;
  const float most = reach < kLargestInt8Value ? reach : kLargestInt8Value;
  return Int8Scale::spanning(-most, most);
}

// Writes every `stride`th column of a key's initial row, starting at column `first`.
template <class T>
HOTROWS_HOST_DEVICE void write_initial(std::byte* row, uint32_t dim, const Init& init, int64_t key,
                                       uint32_t first = 0, uint32_t stride = 1) {
  const RowRandom random(init.seed, key);
  if constexpr (std::is_same_v<T, Int8>) {
    const Int8Scale scale = initial_scale(init);
    if (first == 0) *reinterpret_cast<Int8Scale*>(row) = scale;
    for (uint32_t c = first; c < padded_codes(dim); c += stride) {
      codes_of(row)[c] = c < dim ? scale.code(initial_value<float>(init, random, c)) : 0;
    }
  } else {
    T* values = reinterpret_cast<T*>(row);
    for (uint32_t c = first; c < dim; c += stride) values[c] = initial_value<T>(init, random, c);
  }
}

// Returns the value that a read would give for one column of a key's initial row, without storing
// the row.
HOTROWS_HOST_DEVICE float read_initial(DType dtype, const Init& init, int64_t key,
                                       uint32_t column) {
  float value = initial_value<float>(init, RowRandom(init.seed, key), column);
  if (dtype == DType::kInt8) {
    const Int8Scale scale = initial_scale(init);
    return scale.value(scale.code(value));
  }
  with_type(dtype, [&](auto zero) { value = widen(narrow<decltype(zero)>(value)); });
  return value;
}

}  // namespace hotrows
