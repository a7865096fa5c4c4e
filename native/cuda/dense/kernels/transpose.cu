// This file implements the copy of a transposed array on the GPU.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

constexpr int kTile = 64, kPacked = 4;

// A `TransposeTask` holds the kernel's parameters. The result is contiguous along x, and the input
// along y.
struct TransposeTask {
  std::byte* out;
  const std::byte* in;
  int64_t width, height, in_x_stride, out_y_stride;
  Divisor across, down;  // The number of tiles in each direction.
  StridedIndexer<2> planes;
};

// Each block transposes one tile through shared memory, so that both its loads and its stores cover
// whole cache lines.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ TransposeTask task) {
  constexpr int kLanes = kTile / kCount, kLines = kThreads / kLanes, kSteps = kTile / kLines;
  // The padding avoids bank conflicts in shared memory.
  __shared__ T tile[kTile][kTile + std::max<int>(4 / sizeof(T), 1)];
  const uint64_t band = task.across.into(blockIdx.x), plane = task.down.into(band);
  const int64_t left = (blockIdx.x - band * task.across.value) * kTile;
  const int64_t top = (band - plane * task.down.value) * kTile;
  int64_t corner[2];
  task.planes.locate(plane, corner);
  const int along = threadIdx.x % kLanes * kCount, line = threadIdx.x / kLanes;

  const T* in = reinterpret_cast<const T*>(task.in) + corner[1] + top + along;
  Pack<T, kCount> packs[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int64_t x = left + line + step * kLines;
    if (x < task.width && top + along < task.height)
      packs[step] = *reinterpret_cast<const Pack<T, kCount>*>(in + x * task.in_x_stride);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 0; i < kCount; ++i) tile[line + step * kLines][along + i] = packs[step].values[i];
  }
  __syncthreads();

  T* out = reinterpret_cast<T*>(task.out) + corner[0] + left + along;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Pack<T, kCount> pack;
    for (int i = 0; i < kCount; ++i) pack.values[i] = tile[along + i][line + step * kLines];
    const int64_t y = top + line + step * kLines;
    if (y < task.height && left + along < task.width)
      *reinterpret_cast<Pack<T, kCount>*>(out + y * task.out_y_stride) = pack;
  }
}

}  // namespace

void transpose(const Walk& walk, const View& out, const View& in, OpQueue& queue) {
  const Walk::Axis &x = walk.axes[0], &y = walk.axes[1];
  const TransposeTask task{out.data,
                           in.data,
                           x.extent,
                           y.extent,
                           x.strides[1],
                           y.strides[0],
                           Divisor(divide_up(x.extent, kTile)),
                           Divisor(divide_up(y.extent, kTile)),
                           StridedIndexer<2>(walk, 2)};
  const bool packed = x.extent % kPacked == 0 && y.extent % kPacked == 0 &&
                      in_packs(walk, 0, out, kPacked, 0) && in_packs(walk, 1, in, kPacked, 1);
  with_width(size_of(out.dtype), [&]<class T>(T) {
    launch(packed ? transpose_kernel<T, kPacked> : transpose_kernel<T, 1>, task,
           task.across.value * task.down.value * walk.count(2), queue);
  });
}

void load_transpose_kernels() {
  for (size_t bytes : {1, 2, 4, 8}) {
    with_width(bytes,
               []<class T>(T) { preload(transpose_kernel<T, kPacked>, transpose_kernel<T, 1>); });
  }
}

}  // namespace hotrows::dense::gpu
