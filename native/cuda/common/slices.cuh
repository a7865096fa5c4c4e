// This header defines how kernels divide rows among threads, and how they load and store the parts.
//
// A slice is a few consecutive values of a row, which one thread moves with vector instructions.
// Threads are numbered consecutively over the slices of all rows, so warps are full for any dim.
// With one block for each row, the rate of starting blocks would limit the speed.
#pragma once

#include "device/views.h"

namespace hotrows::cuda {

// A `SlicePosition` identifies a row, and a slice within that row.
struct SlicePosition {
  uint64_t row;
  uint32_t slice;
};

// `RowSlices` splits a flat index into a row and a slice. It divides by multiplying with a
// reciprocal, which is exact for any index below 2^49.
struct RowSlices {
  uint64_t reciprocal;
  uint32_t per_row;

  static RowSlices of(uint32_t per_row) { return {UINT64_MAX / per_row, per_row}; }
  __device__ SlicePosition locate(uint64_t index) const {
    const uint64_t row = __umul64hi(index + 1, reciprocal);
    return {row, static_cast<uint32_t>(index) - static_cast<uint32_t>(row) * per_row};
  }
};

// Returns the widest slice, in values and at most `most`, that the dim and the alignment of `data`
// allow.
inline uint32_t widest(const void* data, uint32_t dim, DType dtype, uint32_t most) {
  return alignment_of(dim | reinterpret_cast<uintptr_t>(data) / size_of(dtype), most);
}

// A `Pack` holds N values, aligned for vector loads and stores.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }
};

// `Word<P>` is a built-in type as wide as P, up to 16 bytes. The compiler would split the load of a
// struct into one load for each field.
template <class P>
using Word = std::conditional_t<
    sizeof(P) >= 16, uint4,
    std::conditional_t<sizeof(P) == 8, uint2,
                       std::conditional_t<sizeof(P) == 4, unsigned, unsigned short>>>;

template <class P, class Move>
__device__ __forceinline__ P load_words(const void* from, Move move) {
  Pack<Word<P>, sizeof(P) / sizeof(Word<P>)> words;
#pragma unroll
  for (int i = 0; i < sizeof(P) / sizeof(Word<P>); ++i)
    words[i] = move(static_cast<const Word<P>*>(from) + i);
  return bit_cast<P>(words);
}

template <class P, class Move>
__device__ __forceinline__ void store_words(void* to, const P& value, Move move) {
  const auto words = bit_cast<Pack<Word<P>, sizeof(P) / sizeof(Word<P>)>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(P) / sizeof(Word<P>); ++i)
    move(static_cast<Word<P>*>(to) + i, words[i]);
}

// Loads through the read-only cache. The running kernel must not write the memory before this read.
template <class P>
__device__ __forceinline__ P load_constant(const void* from) {
  return load_words<P>(from, [](auto* word) { return __ldg(word); });
}
// Works like `load_constant`, for data that is not read again soon and should not evict ids from
// the L1 cache.
template <class P>
__device__ __forceinline__ P load_once(const void* from) {
  if constexpr (sizeof(P) == sizeof(uint4)) {
    uint4 w;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
        : "l"(from));
    return bit_cast<P>(w);
  } else if constexpr (sizeof(P) == sizeof(uint2)) {
    uint2 w;
    asm("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(w.x), "=r"(w.y) : "l"(from));
    return bit_cast<P>(w);
  } else {
    return load_constant<P>(from);
  }
}
template <class P>
__device__ __forceinline__ P load(const void* from) {
  return load_words<P>(from, [](auto* word) { return __ldcg(word); });
}
template <class P>
__device__ __forceinline__ void store(void* to, const P& value) {
  store_words(to, value, [](auto* word, auto bits) { __stcg(word, bits); });
}
// Stores a result with the streaming hint, so that it does not evict rows from the cache.
template <class P>
__device__ __forceinline__ void store_streaming(void* to, const P& value) {
  store_words(to, value, [](auto* word, auto bits) { __stcs(word, bits); });
}

template <class To, class From, int N>
__device__ __forceinline__ Pack<To, N> convert(const Pack<From, N>& from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = narrow<To>(widen(from[i]));
    return to;
  }
}

// Calls f with `width` as a compile-time constant. `width` is a power of two, at most kMaxWidth.
template <int kMaxWidth, class F>
__device__ __forceinline__ void with_width(uint32_t width, F&& f) {
  if constexpr (kMaxWidth == 1) {
    f(std::integral_constant<int, 1>{});
  } else if (width == kMaxWidth) {
    f(std::integral_constant<int, kMaxWidth>{});
  } else {
    with_width<kMaxWidth / 2>(width, f);
  }
}

}  // namespace hotrows::cuda
