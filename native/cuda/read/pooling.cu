// This file implements the kernels that pool bags of rows.
#include "cuda/common/launch.cuh"
#include "cuda/read/reads.cuh"

namespace hotrows::cuda {
namespace {

// This is the largest number of values in a thread's slice.
template <class T>
constexpr int kWidest = std::is_same_v<T, float> ? 4 : 8;

// `PoolBags` is the pooling kernel. Each thread computes one slice of one bag's result by looping
// over the bag's ids, so a bag is summed in the order of its ids. Int8 has its own instantiation,
// because it needs more registers to keep as many loads in flight.
template <class Source, bool kInt8>
struct PoolBags {
  static constexpr int kThreads = 128;
  static constexpr int kDepth = 8;  // Each thread has loads of this many rows in flight.
  // `Kind` says whether a bag's rows are summed, summed with weights or reduced to their maximum.
  enum Kind { kPlain, kWeighted, kLargest };
  Source source;
  Selection selection;
  void* out;
  uint32_t* overflow;
  uint32_t* segment_counts;  // This is set if the bags are segments, whose results are not final.
  RowSlices slices;
  uint32_t first_offset;   // This is the offset of the selection's first id.
  uint32_t stride, width;  // The rows of the output are `stride` values apart.
  DType dtype, out_dtype;

  __device__ void run(unsigned block) const {
    const SlicePosition where = slices.locate(thread_index<PoolBags>(block));
    if (where.row >= selection.bags) return;
    const auto reduce_as = [&](auto zero) {
      using T = decltype(zero);
      with_width<kWidest<T>>(width, [&](auto n) {
        if (selection.mode == PoolingMode::kMax) {
          reduce<T, n(), kLargest>(where);
        } else if (selection.weights) {
          reduce<T, n(), kWeighted>(where);
        } else {
          reduce<T, n(), kPlain>(where);
        }
      });
    };
    if constexpr (kInt8) {
      reduce_as(Int8{});
    } else {
      with_type(dtype, reduce_as);
    }
  }

  __device__ bool stored(int64_t slot) const {
    return source.stored(slot) && (Source::kHasInitialRows || slot != selection.padding);
  }

  template <Kind kKind, int N, class Slice>
  __device__ __forceinline__ void take(const Slice& slice, uint32_t position, bool counts,
                                       Pack<float, N>& result) const {
    float weight = kKind == kWeighted ? __ldg(selection.weights + position) : 1.0f;
    if (!counts) weight = 0;  // Rows are finite, so a weight of 0 adds nothing.
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const float value = slice[c];
      if constexpr (kKind == kLargest) {
        result[c] = counts & (result[c] < value) ? value : result[c];
      } else {
        result[c] += weight * value;
      }
    }
  }

  // Adds the rows of the next kDepth ids to `result`, and returns how many were not skipped. `kAll`
  // selects the fast path, which requires all of the rows to be stored, and otherwise does nothing
  // and returns 0.
  template <class T, int N, Kind kKind, bool kAll>
  __device__ __forceinline__ uint32_t add(uint32_t at, uint32_t end, uint32_t column,
                                          Pack<float, N>& result) const {
    const auto offset = [&](uint32_t d) { return kAll ? d : min(d, end - 1 - at); };
    int64_t slot[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) slot[d] = __ldg(selection.slots + at + offset(d));
    bool counts[kDepth], all = true, any_initial = false;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      all &= counts[d] = (offset(d) == d) & stored(slot[d]);
      any_initial |= slot[d] == kInitialRow;
    }
    if (kAll && !all) return 0;
    if constexpr (Source::kHasInitialRows && !kAll) {
      if (any_initial) return add_singly<T, N, kKind>(at, min(at + kDepth, end), column, result);
    }

    // There are no branches from here on, so that all the loads are in flight together.
    StoredSlice<T, N> slice[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      counts[d] |= kAll;
      slice[d] = StoredSlice<T, N>::template at<Source::kPoolsOnce>(
          source.row(counts[d] ? slot[d] : source.any()), column);
    }
    uint32_t counted = 0;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      take<kKind>(slice[d], at + offset(d), counts[d], result);
      counted += counts[d];
    }
    return counted;
  }

  template <class T, int N, Kind kKind>
  __device__ __forceinline__ uint32_t add_singly(uint32_t at, uint32_t end, uint32_t column,
                                                 Pack<float, N>& result) const {
    uint32_t counted = 0;
#pragma unroll 1
    for (; at < end; ++at) {
      const int64_t slot = __ldg(selection.slots + at);
      if (slot == kSkipped) continue;
      Pack<float, N> slice;
      if (slot == kInitialRow) {
#pragma unroll
        for (int c = 0; c < N; ++c) slice[c] = source.initial(dtype, at, column + c);
      } else {
        slice = StoredSlice<T, N>::template at<Source::kPoolsOnce>(source.row(slot), column)
                    .template as<float>();
      }
      take<kKind>(slice, at, true, result);
      ++counted;
    }
    return counted;
  }

  template <class T, int N, Kind kKind>
  __device__ __forceinline__ void reduce(SlicePosition where) const {
    constexpr bool kMax = kKind == kLargest;
    const uint32_t begin = selection.begin(where.row) - first_offset;
    const uint32_t end = selection.begin(where.row + 1) - first_offset;
    const uint32_t column = where.slice * N;
    Pack<float, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) result[c] = kMax ? -INFINITY : 0.0f;
    uint32_t at = begin;
    while (end - at >= kDepth && add<T, N, kKind, true>(at, end, column, result)) at += kDepth;
    uint32_t counted = at - begin;
    for (; at < end; at += kDepth) counted += add<T, N, kKind, false>(at, end, column, result);
    if (selection.fault && where.slice == 0 && counted != end - begin) {
      for (uint32_t i = begin; i < end; ++i) {
        if (!stored(selection.slots[i])) selection.leave_out(selection.slots[i]);
      }
    }
    if (segment_counts) {
      if (where.slice == 0) segment_counts[where.row] = counted;
      store(static_cast<float*>(out) + where.row * stride + column, result);
      return;
    }
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (counted == 0) {
        result[c] = 0;
      } else if (!kMax && selection.mode == PoolingMode::kMean) {
        result[c] /= static_cast<float>(counted);
      }
    }
    with_type(out_dtype,
              [&](auto zero) { store_as<decltype(zero)>(where.row * stride + column, result); });
  }

  template <class To, int N>
  __device__ __forceinline__ void store_as(uint64_t at, const Pack<float, N>& result) const {
    Pack<To, N> slice;
    unsigned overflowed = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) slice[c] = narrow_for_lookup<To>(result[c], overflowed);
    if (overflowed) *overflow = 1;
    store_streaming(static_cast<To*>(out) + at, slice);
  }
};

// `CombineSegments` is the kernel that turns the results of segments into those of their bags, with
// one thread for each value.
struct CombineSegments {
  static constexpr int kThreads = 128;
  SegmentCombiner combiner;
  RowSlices columns;
  void* out;
  uint32_t* overflow;
  uint32_t bags, stride;
  DType out_dtype;

  __device__ void run(unsigned block) const {
    const SlicePosition where = columns.locate(thread_index<CombineSegments>(block));
    float value;
    if (where.row >= bags || !combiner.combine(where.row, where.slice, value)) return;
    unsigned overflowed = 0;
    with_type(out_dtype, [&](auto zero) {
      using To = decltype(zero);
      static_cast<To*>(out)[where.row * stride + where.slice] =
          narrow_for_lookup<To>(value, overflowed);
    });
    if (overflowed) *overflow = 1;
  }
};

}  // namespace

template <>
inline constexpr int kResidentBlocks<CombineSegments> = 4;

template <class Source, bool kInt8>
inline constexpr int kResidentBlocks<PoolBags<Source, kInt8>> = kInt8 ? 4 : 6;

namespace {

template <bool kInt8>
void start_pools(std::span<const Read> reads, cudaStream_t stream) {
  Launch<PoolBags<BySlot, kInt8>> direct(stream);
  Launch<PoolBags<ByAddress, kInt8>> indirect(stream);
  for (const Read& read : reads) {
    const Op& op = *read.op;
    const RowsView shape = op.table->shape();
    if (op.kind != OpKind::kPool || (shape.dtype == DType::kInt8) != kInt8) continue;
    const Selection& selection = read.selection;
    void* const out = read.segment_rows ? read.segment_rows : read.result_row(read.part->first);
    const uint32_t stride = read.segment_rows ? shape.dim : op.stride();
    const uint32_t width = widest(out, shape.dim, read.segment_rows ? DType::kFloat32 : op.dtype,
                                  shape.dtype == DType::kFloat32 ? kWidest<float> : kWidest<Int8>);
    const RowSlices slices = RowSlices::of(shape.dim / width);
    const double bag_size = std::max(double(selection.count) / std::max(selection.bags, 1u), 1.0);
    const double depth = std::min<double>(bag_size, PoolBags<BySlot, kInt8>::kDepth);
    const auto add = [&](auto& launch, auto source) {
      launch.add(
          {source, selection, out, op.overflow, read.segment_counts, slices,
           selection.offsets ? read.part->first_id : 0, stride, width, shape.dtype, op.dtype},
          uint64_t{selection.bags} * slices.per_row, read.bus_bytes(depth, bag_size / depth));
    };
    op.indirect() ? add(indirect, read.by_address()) : add(direct, read.by_slot());
  }
  direct.go();
  indirect.go();
}

void combine_segments(std::span<const Read> reads, cudaStream_t stream) {
  Launch<CombineSegments> launch(stream);
  for (const Read& read : reads) {
    if (!read.segment_rows) continue;
    const Op& op = *read.op;
    const auto [first, last] = read.part->bags();
    const uint64_t values = uint64_t{last - first} * read.combiner.dim;
    launch.add({read.combiner, RowSlices::of(read.combiner.dim), read.result_row(first),
                op.overflow, last - first, static_cast<uint32_t>(op.stride()), op.dtype},
               values, op.rows_on_device ? 0 : values * size_of(op.dtype));
  }
  launch.go();
}

}  // namespace

void pool(std::span<const Read> reads, cudaStream_t stream) {
  start_pools<false>(reads, stream);
  start_pools<true>(reads, stream);
  combine_segments(reads, stream);
}

void load_pool_kernels() {
  load_kernels<PoolBags<BySlot, false>, PoolBags<BySlot, true>, PoolBags<ByAddress, false>,
               PoolBags<ByAddress, true>, CombineSegments>();
}

}  // namespace hotrows::cuda
