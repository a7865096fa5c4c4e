// This header defines how the read kernels address rows, and how a thread holds a slice in
// registers.
#pragma once

#include "cuda/common/slices.cuh"
#include "device/initial_rows.h"
#include "device/locate.h"

namespace hotrows::cuda {

// `BySlot` is the row source for a dense table on the GPU, where the selection holds slots.
struct BySlot {
  static constexpr bool kHasInitialRows = false, kPoolsOnce = true;
  const std::byte* data;
  uint64_t slots;
  uint32_t row_bytes;

  __device__ bool stored(int64_t slot) const { return static_cast<uint64_t>(slot) < slots; }
  __device__ const std::byte* row(int64_t slot) const { return data + slot * row_bytes; }
  // Returns a slot that is safe to load and has finite values, to stand in for a skipped id.
  __device__ int64_t any() const { return 0; }
};

// `ByAddress` is the row source for keyed and host tables, where the selection holds the addresses
// that a `RowLocator` returned.
struct ByAddress {
  static constexpr bool kHasInitialRows = true;
  // Pools load these rows through the L1 cache. It is the only cache that keeps host memory, so
  // without it each repeat of a row would cross the PCIe bus.
  static constexpr bool kPoolsOnce = false;
  const std::byte* zero_row;
  const int64_t* seeds;
  Init init;

  __device__ bool stored(int64_t address) const {
    return static_cast<uintptr_t>(address) > kInitialRow;
  }
  __device__ const std::byte* row(int64_t address) const {
    return reinterpret_cast<const std::byte*>(address);
  }
  __device__ int64_t any() const { return reinterpret_cast<int64_t>(zero_row); }
  // Computes one value of an initial row. It is not inlined, so that one copy serves every dtype
  // and width and the hot loops stay small.
  __device__ __noinline__ float initial(DType dtype, uint32_t position, uint32_t column) const {
    return read_initial(dtype, init, __ldg(seeds + position), column);
  }
};

template <class P, bool kOnce>
__device__ __forceinline__ P load_stored(const void* from) {
  return kOnce ? load_once<P>(from) : load_constant<P>(from);
}

// A `StoredSlice` holds N values of a row in their stored format, and converts them on access.
template <class T, int N>
struct StoredSlice {
  Pack<T, N> values;

  template <bool kOnce>
  __device__ __forceinline__ static StoredSlice at(const std::byte* row, uint32_t column) {
    return {load_stored<Pack<T, N>, kOnce>(reinterpret_cast<const T*>(row) + column)};
  }
  __device__ __forceinline__ float operator[](int i) const { return widen(values[i]); }
  template <class To>
  __device__ __forceinline__ Pack<To, N> as() const {
    return convert<To>(values);
  }
};

// This specialisation holds the row's scale and N packed int8 codes.
template <int N>
struct StoredSlice<Int8, N> {
  Int8Scale scale;
  Pack<uint32_t, (N + 3) / 4> codes;

  template <bool kOnce>
  __device__ __forceinline__ static StoredSlice at(const std::byte* row, uint32_t column) {
    const std::byte* from = row + sizeof(Int8Scale) + column;
    StoredSlice slice{load_stored<Int8Scale, kOnce>(row), {}};
    if constexpr (N >= 4) {
      slice.codes = load_stored<decltype(codes), kOnce>(from);
    } else {
      slice.codes[0] =
          __ldg(reinterpret_cast<const std::conditional_t<N == 2, uint16_t, uint8_t>*>(from));
    }
    return slice;
  }
  __device__ __forceinline__ float operator[](int i) const {
    return scale.value(unpack_code(codes[i / 4], i % 4));
  }
  template <class To>
  __device__ __forceinline__ Pack<To, N> as() const {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = narrow<To>((*this)[i]);
    return to;
  }
};

}  // namespace hotrows::cuda
