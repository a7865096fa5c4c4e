// This file implements the lookup kernels, which copy rows to the reply.
#include "cuda/common/launch.cuh"
#include "cuda/read/reads.cuh"

namespace hotrows::cuda {
namespace {

// A `SliceCopier` is the body that the lookup kernels share. Each thread copies kDepth slices from
// the table to the output, and converts them if the dtypes differ. `kGaps` is for a table of a
// Features op. It is a compile-time choice, because the extra registers would slow a plain lookup.
template <class Source, bool kGaps>
struct SliceCopier {
  static constexpr int kThreads = 256, kDepth = 4;
  Source source;
  const int64_t* slots;
  uint32_t *fault, *overflow;
  void* out;
  uint64_t total;  // The number of slices in the output.
  RowSlices slices;
  uint32_t width;
  uint32_t gap;  // The number of slices of other tables that lie between two rows of the output.
  DType from, to;

  template <class Slice>
  __device__ __forceinline__ Slice* destination(uint64_t i) const {
    return static_cast<Slice*>(out) + (kGaps ? i + slices.locate(i).row * gap : i);
  }

  // The loads of all kDepth slices are issued before any store, so that their latencies overlap.
  template <class From, class To, int N>
  __device__ __forceinline__ void move(unsigned block) const {
    const uint64_t first = uint64_t{block} * (kThreads * kDepth) + threadIdx.x;
    // Threads beyond the end repeat the last slice, so that no load needs a bounds check.
    const auto locate = [&](int d) { return slices.locate(min(first + d * kThreads, total - 1)); };
    int64_t slot[kDepth];
    uint32_t column[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      slot[d] = __ldg(slots + locate(d).row);
      column[d] = locate(d).slice * N;
    }
    StoredSlice<From, N> value[kDepth];
    bool absent = false;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      value[d] = {};
      if (source.stored(slot[d])) {
        value[d] = StoredSlice<From, N>::template at<false>(source.row(slot[d]), column[d]);
      } else {
        absent = true;
      }
    }
    unsigned overflowed = 0;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const uint64_t i = first + d * kThreads;
      if (i < total) store_streaming(destination<Pack<To, N>>(i), output<To>(value[d], overflowed));
    }
    if (overflowed) *overflow = 1;
    if (!absent) return;
    if (fault) *fault = 1;
    if constexpr (Source::kHasInitialRows) write_initial_rows<To, N>(first);
  }

  template <class To, class From, int N>
  __device__ __forceinline__ static Pack<To, N> output(const StoredSlice<From, N>& stored,
                                                       unsigned& overflowed) {
    if constexpr (std::is_same_v<To, From> || std::is_same_v<To, float>) {
      return stored.template as<To>();
    } else {
      Pack<To, N> slice;
#pragma unroll
      for (int c = 0; c < N; ++c) slice[c] = narrow_for_lookup<To>(stored[c], overflowed);
      return slice;
    }
  }

  // Overwrites the zeros that `move` wrote for absent keys with their initial rows.
  template <class To, int N>
  __device__ __forceinline__ void write_initial_rows(uint64_t first) const {
#pragma unroll 1
    for (uint64_t i = first; i < min(first + kDepth * kThreads, total); i += kThreads) {
      const SlicePosition where = slices.locate(i);
      if (__ldg(slots + where.row) != kInitialRow) continue;
      Pack<To, N> slice;
      unsigned overflowed = 0;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float value = source.initial(from, where.row, where.slice * N + c);
        slice[c] = narrow_for_lookup<To>(value, overflowed);
      }
      if (overflowed) *overflow = 1;
      store_streaming(destination<Pack<To, N>>(i), slice);
    }
  }
};

// `Gather` is the lookup kernel for a dense table on the GPU when no conversion is needed. It
// copies slices of up to 16 bytes, and measures their width in units of 2 bytes whatever the dtype.
template <bool kGaps>
struct Gather {
  static constexpr int kThreads = SliceCopier<BySlot, kGaps>::kThreads;
  SliceCopier<BySlot, kGaps> copier;

  __device__ void run(unsigned block) const {
    with_width<8>(copier.width,
                  [&](auto n) { copier.template move<Float16, Float16, n()>(block); });
  }
};

// `GatherAs` is the lookup kernel for all other cases. Its slices have up to 4 values, which is 16
// bytes of float32.
template <class Source, bool kGaps>
struct GatherAs {
  static constexpr int kThreads = SliceCopier<Source, kGaps>::kThreads;
  SliceCopier<Source, kGaps> copier;

  __device__ void run(unsigned block) const {
    with_row_type(copier.from, [&](auto stored) {
      with_type(copier.to, [&](auto wanted) { run<decltype(stored), decltype(wanted)>(block); });
    });
  }

  template <class From, class To>
  __device__ __forceinline__ void run(unsigned block) const {
    if constexpr (Source::kHasInitialRows || !std::is_same_v<From, To>) {
      with_width<4>(copier.width, [&](auto n) { copier.template move<From, To, n()>(block); });
    }
  }
};

template <bool kGaps>
void start_lookups(std::span<const Read> reads, cudaStream_t stream) {
  Launch<Gather<kGaps>> copies(stream);
  Launch<GatherAs<BySlot, kGaps>> conversions(stream);
  Launch<GatherAs<ByAddress, kGaps>> indirect(stream);
  for (const Read& read : reads) {
    const Op& op = *read.op;
    if (op.kind != OpKind::kLookup || (op.column.count > 1) != kGaps) continue;
    const RowsView shape = op.table->shape();
    void* const out = read.result_row(read.part->first);
    const bool as_stored = op.dtype == shape.dtype && !op.indirect();
    const uint32_t width = widest(out, shape.dim, op.dtype, as_stored ? 16 / size_of(op.dtype) : 4);
    const RowSlices slices = RowSlices::of(shape.dim / width);
    const uint64_t total = uint64_t{read.selection.count} * slices.per_row;
    const auto add = [&](auto& launch, auto source, uint32_t units) {
      launch.add({{source, read.selection.slots, read.selection.fault, op.overflow, out, total,
                   slices, units, (op.column.count - 1) * slices.per_row, shape.dtype, op.dtype}},
                 divide_up(total, SliceCopier<BySlot, kGaps>::kDepth), read.bus_bytes(1, 1));
    };
    if (op.indirect()) {
      add(indirect, read.by_address(), width);
    } else if (as_stored) {
      add(copies, read.by_slot(), width * size_of(op.dtype) / 2);
    } else {
      add(conversions, read.by_slot(), width);
    }
  }
  copies.go();
  conversions.go();
  indirect.go();
}

}  // namespace

void gather(std::span<const Read> reads, cudaStream_t stream) {
  start_lookups<false>(reads, stream);
  start_lookups<true>(reads, stream);
}

void load_gather_kernels() {
  load_kernels<Gather<false>, GatherAs<BySlot, false>, GatherAs<ByAddress, false>, Gather<true>,
               GatherAs<BySlot, true>, GatherAs<ByAddress, true>>();
}

}  // namespace hotrows::cuda
