// This file implements elementwise ops on the GPU.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

// A `Source` is one input of an elementwise op: an array or a constant.
struct Source {
  const std::byte* data;  // Null for a constant.
  uint64_t constant;
  bool broadcast;  // Whether the input has the same value all along axis 0.

  template <class T, int kCount>
  __device__ Pack<T, kCount> read(int64_t at) const {
    const T* first = reinterpret_cast<const T*>(data) + at;
    if (kCount > 1 && !broadcast) return *reinterpret_cast<const Pack<T, kCount>*>(first);
    T value;
    memcpy(&value, &constant, sizeof value);
    if (data) value = *first;
    Pack<T, kCount> pack;
    for (T& each : pack.values) each = value;
    return pack;
  }
};

// A `MapTask` holds the parameters of `map_kernel`.
template <int kInputs>
struct MapTask {
  MapOp op;
  uint64_t packs;
  std::byte* out;
  Source inputs[3];
  StridedIndexer<kInputs + 1> indexer;
};

template <class F>
constexpr int kPacked =
    16 / std::max({sizeof(typename F::A), sizeof(typename F::B), sizeof(typename F::Out)});
// Each thread processes this many packs, with all their loads in flight together.
template <int kCount>
constexpr int kEach = kCount == 1 ? 4 : 2;

// Each thread loads a few packs of every input, applies the op and stores the results. The op is
// chosen at run time, once for all of a thread's values. That costs no memory bandwidth, and leaves
// a tenth as many kernels to compile and load.
template <class F, int kCount>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const __grid_constant__ MapTask<F::kInputs> task) {
  using Out = typename F::Out;
  constexpr int kPacks = kEach<kCount>;
  const uint64_t first = uint64_t{blockIdx.x} * kThreads * kPacks + threadIdx.x;
  Pack<typename F::A, kCount> a[kPacks];
  Pack<typename F::B, kCount> b[kPacks] = {};
  Pack<typename F::C, kCount> c[kPacks] = {};
  int64_t at[kPacks][F::kInputs + 1];
  if (first >= task.packs) return;
  const uint64_t column = task.indexer.locate(first, at[0]);
  // If all of the thread's packs are in one row, their offsets need no division.
  if (column + (kPacks - 1) * kThreads < task.indexer.extents[0].value) {
#pragma unroll
    for (int i = 1; i < kPacks; ++i) {
      for (int j = 0; j <= F::kInputs; ++j)
        at[i][j] = at[i - 1][j] + kThreads * task.indexer.strides[0][j];
    }
  } else {
#pragma unroll
    for (int i = 1; i < kPacks; ++i)
      task.indexer.locate(min(first + i * kThreads, task.packs - 1), at[i]);
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    a[i] = task.inputs[0].template read<typename F::A, kCount>(at[i][1]);
    if constexpr (F::kInputs > 1)
      b[i] = task.inputs[1].template read<typename F::B, kCount>(at[i][2]);
    if constexpr (F::kInputs > 2)
      c[i] = task.inputs[2].template read<typename F::C, kCount>(at[i][3]);
  }
  Pack<Out, kCount> results[kPacks];
  F::with(task.op, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        results[i].values[j] = apply<F>(function, a[i].values[j], b[i].values[j], c[i].values[j]);
    }
  });
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (first + i * kThreads >= task.packs) return;
    *reinterpret_cast<Pack<Out, kCount>*>(reinterpret_cast<Out*>(task.out) + at[i][0]) = results[i];
  }
}

// `skip` is the number of positions to leave out at the start. It is nonzero only for a walk with
// one axis.
template <int kInputs>
MapTask<kInputs> task_of(MapOp op, const Walk& walk, const View& out, std::span<const View> inputs,
                         int64_t skip) {
  const auto start = [&](const View& view, int operand) {
    return view.data + skip * walk.axes[0].strides[operand] * size_of(view.dtype);
  };
  MapTask<kInputs> task{
      op, uint64_t(walk.count()), start(out, 0), {}, StridedIndexer<kInputs + 1>(walk)};
  for (int i = 0; i < kInputs; ++i) {
    task.inputs[i] = {start(inputs[i], i + 1), inputs[i].constant, !walk.axes[0].strides[i + 1]};
  }
  return task;
}

bool all_in_packs(const Walk& walk, const View& out, std::span<const View> inputs, int count) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (walk.axes[0].strides[i + 1] && !in_packs(walk, i + 1, inputs[i], count)) return false;
  }
  return in_packs(walk, 0, out, count) && (walk.rank == 1 || walk.axes[0].extent % count == 0);
}

template <int kInputs>
using Kernel = void (*)(MapTask<kInputs>);

template <int kInputs>
void run(Kernel<kInputs> by_packs, Kernel<kInputs> by_values, int count, MapOp op, Walk walk,
         const View& out, std::span<const View> inputs, OpQueue& queue) {
  int64_t done = 0;
  if (walk.axes[0].extent >= count && all_in_packs(walk, out, inputs, count)) {
    Walk packed = walk;
    step_by_packs(packed, count);
    launch(by_packs, task_of<kInputs>(op, packed, out, inputs, 0),
           divide_up(packed.count(), kThreads * kEach<2>), queue);
    done = packed.axes[0].extent * count;
  }
  if (!(walk.axes[0].extent -= done)) return;
  launch(by_values, task_of<kInputs>(op, walk, out, inputs, done),
         divide_up(walk.count(), kThreads * kEach<1>), queue);
}

bool transposes(Walk& walk) {
  constexpr int64_t kMinExtent = 16;  // Narrower tiles would be mostly empty.
  return walk.axes[0].strides[0] == 1 && walk.find_transpose(1) &&
         std::min(walk.axes[0].extent, walk.axes[1].extent) >= kMinExtent;
}

}  // namespace

void map(MapOp op, const View& out, std::span<const View> inputs, OpQueue& queue) {
  Walk walk = walk_of_map(out, inputs);
  if (op == MapOp::kCopy && inputs[0].dtype == out.dtype && transposes(walk)) {
    return transpose(walk, out, inputs[0], queue);
  }
  with_family(op, inputs[0].dtype, out.dtype, [&]<class F>(F) {
    run<F::kInputs>(map_kernel<F, kPacked<F>>, map_kernel<F, 1>, kPacked<F>, op, walk, out, inputs,
                    queue);
  });
}

void load_map_kernels() {
  for (MapOp op :
       {MapOp::kCopy, MapOp::kExp, MapOp::kSin, MapOp::kAdd, MapOp::kEqual, MapOp::kWhere}) {
    for (DType in : kDTypes) {
      for (DType out : kDTypes) {
        with_family(op, in, out,
                    []<class F>(F) { preload(map_kernel<F, kPacked<F>>, map_kernel<F, 1>); });
      }
    }
  }
}

}  // namespace hotrows::dense::gpu
