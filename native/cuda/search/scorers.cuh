// This header defines the two scorers, with which a warp computes the sums of 32 rows against
// queries.
//
// Both use the layout of a tensor core's operands. A quad is four neighbouring lanes, and quad q
// works on rows q, q + 8, q + 16 and q + 24. Each lane reads eight of every 32 columns. In the end,
// each lane holds the sums of its quad's rows for two queries in each tile of eight queries.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {

constexpr int kQuadRows = 4;

// `QuadRows` holds the addresses of a quad's rows, with null where a position has no row.
using QuadRows = const std::byte* [kQuadRows];

// `QuadSums` holds one lane's results, indexed by tile of queries, row and query.
template <int kTiles>
struct QuadSums {
  float of[kTiles][kQuadRows][2] = {};
  // Under cosine, each row's sum of squares over this lane's columns.
  float squares[kQuadRows] = {};
};

// Loads 16 bytes of a row. A quad reads half of a cache line at a time, and prefetching the whole
// line into L2 makes a scan a fifth faster. With `kOnce`, the data bypasses the L1 cache, which
// holds the queries.
template <bool kOnce>
__device__ uint4 load_slice(const std::byte* at) {
  uint4 slice;
#define HOTROWS_LOAD(hints)                                                 \
  asm volatile("ld.global.nc" hints ".v4.u32 {%0, %1, %2, %3}, [%4];"       \
               : "=r"(slice.x), "=r"(slice.y), "=r"(slice.z), "=r"(slice.w) \
               : "l"(at))
  if constexpr (kOnce) {
    HOTROWS_LOAD(".L1::no_allocate.L2::128B");
  } else {
    HOTROWS_LOAD(".L2::128B");
  }
#undef HOTROWS_LOAD
  return slice;
}

// `TensorScorer` computes dot products on tensor cores, for dot and cosine. It needs rows of 16-bit
// values that are aligned to 16 bytes.
template <class T, int kQueryTiles>
struct TensorScorer {
  static constexpr int kTiles = kQueryTiles, kResident = kTiles == 1 ? 6 : 3;

  __device__ static void sum(const TopKState& top_k, const QuadRows& rows, uint32_t first_query,
                             QuadSums<kTiles>& sums) {
    const uint32_t lane = threadIdx.x % kWarp, slices = top_k.range.rows.dim / 8;
    const uint32_t tile_slices = top_k.columns / 8 * kTileQueries;
    const uint4* queries =
        static_cast<const uint4*>(top_k.queries) + first_query / kTileQueries * tile_slices + lane;
    for (uint32_t slice = 0; slice < slices; slice += 8, queries += 2 * kWarp) {
      uint4 values[2][kQuadRows];
#pragma unroll
      for (int r = 0; r < kQuadRows; ++r) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t at = slice + 4 * half + lane % 4;
          values[half][r] =
              rows[r] && at < slices ? load_slice<true>(rows[r] + at * sizeof(uint4)) : uint4{};
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile == kBatchTiles && first_query + tile * kTileQueries >= top_k.count) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          // The columns are not in the instruction's nominal order. That is harmless, because rows
          // and queries are permuted in the same way.
          const uint4 query = __ldg(queries + tile * tile_slices + half * kWarp);
#pragma unroll
          for (int r = 0; r < kQuadRows; r += 2) {
            const uint4 &top = values[half][r], &bottom = values[half][r + 1];
            auto& of = sums.of[tile];
            multiply(of[r], of[r + 1], {top.x, bottom.x, top.y, bottom.y}, {query.x, query.y});
            multiply(of[r], of[r + 1], {top.z, bottom.z, top.w, bottom.w}, {query.z, query.w});
          }
        }
      }
      if (top_k.ranking.metric != Metric::kCosine) continue;
#pragma unroll
      for (int r = 0; r < kQuadRows; ++r) {
        add_squares(values[0][r], sums.squares[r]);
        add_squares(values[1][r], sums.squares[r]);
      }
    }
  }

 private:
  __device__ static void add_squares(uint4 packed, float& squares) {
    const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = widen(T{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)});
      squares = fmaf(value, value, squares);
    }
  }

  __device__ static void multiply(float (&top)[2], float (&bottom)[2], uint4 a, uint2 b) {
#define HOTROWS_MMA(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])    \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (std::is_same_v<T, Float16>) {
      HOTROWS_MMA("f16");
    } else {
      HOTROWS_MMA("bf16");
    }
#undef HOTROWS_MMA
  }
};

// `PlainScorer` computes sums in float32 without tensor cores, for any dtype and metric.
template <class T>
struct PlainScorer {
  static constexpr int kTiles = 1, kResident = 4;

  __device__ static void sum(const TopKState& top_k, const QuadRows& rows, uint32_t first_query,
                             QuadSums<1>& sums) {
    const uint32_t lane = threadIdx.x % kWarp, dim = top_k.range.rows.dim;
    const uint32_t count = top_k.count - first_query;
    const Metric metric = top_k.ranking.metric;
    const float* queries =
        static_cast<const float*>(top_k.queries) + size_t{first_query} * top_k.columns;
    float partial[kTileQueries][kQuadRows] = {};
    for (uint32_t start = 0; start < dim; start += 32) {
      // A lane's eight columns are two groups of four, 16 apart, so that a quad's loads are
      // contiguous.
      const uint32_t column = start + lane % 4 * 4;
      float values[kQuadRows][8];
      load(rows, column, dim, values);
#pragma unroll
      for (int q = 0; q < kTileQueries; ++q) {
        if (q && q >= count) break;
        const auto* at = reinterpret_cast<const float4*>(queries + q * top_k.columns + column);
        const float4 low = __ldg(at), high = __ldg(at + 4);
        const float query[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        if (metric == Metric::kL2) {
          each([&](int r, int c) {
            const float apart = values[r][c] - query[c];
            partial[q][r] = fmaf(apart, apart, partial[q][r]);
          });
        } else {
          each([&](int r, int c) { partial[q][r] = fmaf(values[r][c], query[c], partial[q][r]); });
        }
      }
      if (metric != Metric::kCosine) continue;
      each([&](int r, int c) {
        sums.squares[r] = fmaf(values[r][c], values[r][c], sums.squares[r]);
      });
    }
    // The quad adds up its partial sums in two exchanges. Each total is (lane 0 + lane 2) + (lane 1
    // + lane 3), whichever lane ends up with it.
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      float four[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) four[q] = exchange_sums(partial[q][r], partial[q + 4][r], 2);
#pragma unroll
      for (int q = 0; q < 2; ++q) sums.of[0][r][q] = exchange_sums(four[q], four[q + 2], 1);
    }
  }

 private:
  template <class Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuadRows * 8; ++i) visit(i % kQuadRows, i / kQuadRows);
  }

  // Of two lanes whose numbers differ in `bit`, the first gets the sum of both `low`s, and the
  // second the sum of both `high`s.
  __device__ static float exchange_sums(float low, float high, unsigned bit) {
    const bool second = threadIdx.x & bit;
    return (second ? high : low) + __shfl_xor_sync(kAllLanes, second ? low : high, bit);
  }

  // Loads this lane's eight columns of each row as float32. Columns beyond the dim and null rows
  // give zeros.
  __device__ static void load(const QuadRows& rows, uint32_t column, uint32_t dim,
                              float (&values)[kQuadRows][8]) {
    const auto column_of = [&](int c) { return column + c / 4 * 16 + c % 4; };
    if constexpr (std::is_same_v<T, Int8>) {
      float2 scales[kQuadRows];
      uint32_t codes[kQuadRows][2];
      each([&](int r, int c) {
        if (c == 0) scales[r] = fetch<float2>(rows[r], 0, true);
        if (c % 4) return;
        codes[r][c / 4] =
            fetch<uint32_t>(rows[r], sizeof(Int8Scale) + column_of(c), column_of(c) < dim);
      });
      each([&](int r, int c) {
        const float code = unpack_code(codes[r][c / 4], c % 4);
        values[r][c] = column_of(c) < dim ? Int8Scale{scales[r].x, scales[r].y}.value(code) : 0.0f;
      });
    } else if (dim % 4 == 0) {
      using Four = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      // `Unpacked` is a loaded word, viewed as four values.
      struct Unpacked {
        T at[4];
      };
      Four fours[kQuadRows][2];
      each([&](int r, int c) {
        if (c % 4) return;
        fours[r][c / 4] = fetch<Four>(rows[r], column_of(c) * sizeof(T), column_of(c) < dim);
      });
      each([&](int r, int c) {
        values[r][c] = widen(bit_cast<Unpacked>(fours[r][c / 4]).at[c % 4]);
      });
    } else {
      using One = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
      each([&](int r, int c) {
        const One bits = fetch<One>(rows[r], column_of(c) * sizeof(T), column_of(c) < dim);
        values[r][c] = widen(bit_cast<T>(bits));
      });
    }
  }

  template <class Word>
  __device__ static Word fetch(const std::byte* row, uint32_t offset, bool inside) {
    if constexpr (std::is_same_v<Word, uint4>) {
      return row && inside ? load_slice<false>(row + offset) : Word{};
    } else {
      return row && inside ? __ldg(reinterpret_cast<const Word*>(row + offset)) : Word{};
    }
  }
};

}  // namespace hotrows::cuda
