// This file implements reductions on the GPU. Here, the "lanes" of a result are the threads of a
// block that work on it. If there are few results, each is also split into "shares" for several
// blocks, and a second launch combines their partial totals. There are no atomics, so the order of
// the operations is fixed.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

// A `ReduceTask` holds the parameters of `reduce_kernel`. Each result has 2^`lane_bits` lanes.
struct ReduceTask {
  ReduceOp op;
  // If set, neighbouring threads work on neighbouring results. Otherwise they share a result.
  bool along_kept;
  int lane_bits;
  // The number of results, and of values for each result. One of the two may count packs.
  uint64_t items, values;
  // If nonzero, each result has this many contiguous values, which need not be aligned to packs.
  uint64_t ragged;
  int64_t out_stride;  // The output stride between the results of one pack.
  Divisor groups;      // The number of blocks for one share of all the results.
  unsigned shares;
  const std::byte* in;
  // The partial totals, indexed by [share, result], if there are several shares.
  std::byte* partials;
  Totals totals;
  StridedIndexer<2> kept;
  StridedIndexer<1> folded;
};

template <class T>
constexpr int kPacked = std::min<int>(16 / sizeof(T), 8);

// Combines one thread's part of a result's values, into one total for each position in a pack.
template <class T, int kCount, class Combine>
__device__ void fold_part(const ReduceTask& task, const T* in, uint64_t share, unsigned lane,
                          Total<T> (&totals)[kCount], Combine combine) {
  using Values = Pack<T, kCount>;
  constexpr int kInFlight = kCount == 1 ? 8 : 4;
  const auto fold = [&](const Values& pack) {
    for (int j = 0; j < kCount; ++j) totals[j] = combine(totals[j], lift(pack.values[j]));
  };
  const unsigned lanes = 1 << task.lane_bits;
  uint64_t packs = task.values;
  if (kCount > 1 && task.ragged) {
    const unsigned head = -reinterpret_cast<uintptr_t>(in) / sizeof(T) % kCount;
    packs = (task.ragged - head) / kCount;
    const unsigned loose = share ? 0 : task.ragged - packs * kCount;
    for (unsigned i = lane; i < loose; i += lanes)
      totals[0] = combine(totals[0], lift(in[i < head ? i : i + packs * kCount]));
    in += head;
  }

  const uint64_t step = uint64_t{task.shares} * lanes;
  uint64_t next = share * lanes + lane;
  if (task.folded.rank == 1) {
    const int64_t stride = step * task.folded.strides[0][0];
    const T* from = in + next * task.folded.strides[0][0];
    for (; next + (kInFlight - 1) * step < packs; next += kInFlight * step) {
      Values held[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += stride)
        held[i] = *reinterpret_cast<const Values*>(from);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) fold(held[i]);
    }
  }
  for (; next < packs; next += 2 * step) {
    const bool both = next + step < packs;
    int64_t first[1], second[1];
    task.folded.locate(next, first);
    task.folded.locate(both ? next + step : next, second);
    const Values one = *reinterpret_cast<const Values*>(in + first[0]);
    const Values other = *reinterpret_cast<const Values*>(in + second[0]);
    fold(one);
    if (both) fold(other);
  }
}

// Each thread first combines its own part of the values. The lanes of a result then combine their
// totals in a tree in shared memory, and lane 0 writes the result or the share's partial total.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const __grid_constant__ ReduceTask task) {
  using S = Total<T>;
  __shared__ S shared[kCount][kThreads];
  const unsigned lanes = 1 << task.lane_bits, item_bits = 8 - task.lane_bits;
  const unsigned lane = task.along_kept ? threadIdx.x >> item_bits : threadIdx.x & (lanes - 1);
  const unsigned own =
      task.along_kept ? threadIdx.x & ((1 << item_bits) - 1) : threadIdx.x >> task.lane_bits;
  const uint64_t share = task.groups.into(blockIdx.x);
  const uint64_t item = ((blockIdx.x - share * task.groups.value) << item_bits) + own;
  int64_t at[2];
  task.kept.locate(min(item, task.items - 1), at);
  const T* in = reinterpret_cast<const T*>(task.in) + at[0];
  const int results = task.along_kept ? kCount : 1;

  S totals[kCount];
  with_fold<S>(task.op, [&](S identity, auto combine) {
    for (S& total : totals) total = identity;
    if (item < task.items) fold_part(task, in, share, lane, totals, combine);
    for (int j = 1; j < kCount; ++j) {
      if (!task.along_kept) totals[0] = combine(totals[0], totals[j]);
    }
    for (unsigned half = lanes / 2; half; half /= 2) {
      // One barrier for each round is enough, because a round writes only elements that the
      // previous round did not read.
      for (int j = 0; j < kCount; ++j) {
        if (j < results && lane >= half && lane < 2 * half) shared[j][threadIdx.x] = totals[j];
      }
      __syncthreads();
      const unsigned partner = threadIdx.x + (task.along_kept ? half << item_bits : half);
      for (int j = 0; j < kCount; ++j) {
        if (j < results && lane < half) totals[j] = combine(totals[j], shared[j][partner]);
      }
    }
  });

  if (lane || item >= task.items) return;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if (j >= results) break;
    if (task.shares > 1) {
      reinterpret_cast<S*>(task.partials)[(share * task.items + item) * results + j] = totals[j];
    } else {
      task.totals.set(at[1] + j * task.out_stride, totals[j]);
    }
  }
}

int bits_for(uint64_t count, int most) { return std::min<int>(std::bit_width(count - 1), most); }

// Returns the plan of the second launch, which combines the shares' partial totals.
Reduction over_partials(Reduction plan, int64_t shares) {
  int64_t stride = 1;
  for (int axis = 0; axis < plan.kept.rank; stride *= plan.kept.axes[axis++].extent)
    plan.kept.axes[axis].strides[0] = stride;
  plan.folded = {};
  plan.folded.add({shares, {stride}});
  return plan;
}

void run(ReduceOp op, const Reduction& plan, const View& in, bool may_share, OpQueue& queue) {
  const Walk::Axis &kept = plan.kept.axes[0], &folded = plan.folded.axes[0];
  const bool along_kept =
      kept.extent > 1 &&
      (folded.extent == 1 ||
       (kept.strides[0] && std::abs(kept.strides[0]) < std::abs(folded.strides[0])));
  Reduction packed = plan;
  Walk& inner = along_kept ? packed.kept : packed.folded;
  const Walk& outer = along_kept ? packed.folded : packed.kept;
  void (*kernel)(ReduceTask) = nullptr;
  uint64_t ragged = 0;
  with_any_type(in.dtype, [&]<class T>(T) {
    constexpr int kCount = kPacked<T>;
    const auto aligned = [](const Walk::Axis& axis) { return axis.strides[0] % kCount == 0; };
    const bool fits = inner.axes[0].extent % kCount == 0 && in_packs(inner, 0, in, kCount) &&
                      std::ranges::all_of(outer.axes, aligned);
    const bool one_row = !along_kept && inner.rank == 1 && folded.strides[0] == 1;
    if (!fits && one_row && folded.extent >= 8 * kCount) ragged = folded.extent;
    if (fits || ragged) step_by_packs(inner, kCount);
    kernel = fits || ragged ? reduce_kernel<T, kCount> : reduce_kernel<T, 1>;
  });

  const uint64_t items = packed.kept.count(), values = packed.folded.count();
  // Fewer lanes leave less to combine, so use only as many as it takes to fill the GPU and to read
  // whole cache lines.
  const uint64_t threads = 4096 * queue.multiprocessors();
  const int enough = std::max(bits_for(divide_up(threads, items), 8), along_kept ? 0 : 3);
  int lane_bits = std::max(std::min(bits_for(divide_up(values, 4), 8), enough),
                           along_kept ? 0 : bits_for(divide_up(values, 16), 8));
  if (along_kept) lane_bits = std::min(lane_bits, 8 - bits_for(items, 5));
  const uint64_t groups = divide_up(items, kThreads >> lane_bits);
  const uint64_t wanted = 32 * queue.multiprocessors() / groups, most = (values >> lane_bits) / 16;
  const unsigned shares = may_share ? std::max<uint64_t>(std::min(wanted, most), 1) : 1;
  View partials;
  partials.dtype = is_float(in.dtype) ? DType::kFloat32 : DType::kInt64;
  Memory scratch;
  if (shares > 1) scratch = queue.allocate(shares * plan.kept.count() * size_of(partials.dtype));
  partials.data = scratch.get();
  launch(kernel,
         {op, along_kept, lane_bits, items, values, ragged, kept.strides[1], Divisor(groups),
          shares, in.data, partials.data, plan.totals, StridedIndexer<2>(packed.kept),
          StridedIndexer<1>(packed.folded)},
         groups * shares, queue);
  if (shares > 1) run(op, over_partials(plan, shares), partials, false, queue);
}

}  // namespace

void reduce(ReduceOp op, const View& out, const View& in, OpQueue& queue) {
  run(op, plan_reduction(op, out, in), in, true, queue);
}

void load_reduce_kernels() {
  for (DType dtype : kDTypes) {
    with_any_type(dtype,
                  []<class T>(T) { preload(reduce_kernel<T, kPacked<T>>, reduce_kernel<T, 1>); });
  }
}

}  // namespace hotrows::dense::gpu
