// This file implements max and average pooling on the GPU, for any window shape.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

// A `Side` describes one of the three spatial axes along which a window moves. In 2-D pooling, the
// first side has a length of 1.
struct Side {
  int64_t size = 1, dilation = 1, before = 0, after = 0, extent = 1, stride = 0;

  // Finds the range [first, end) of a window's taps (its elements) that lie in [low, high), for a
  // window that begins at `start`.
  __device__ void taps(int64_t start, int64_t low, int64_t high, int& first, int& end) const {
    const auto below = [&](int64_t edge) {
      const int64_t gap = max(edge - start, int64_t{0});
      return min(dilation == 1 ? gap : (gap + dilation - 1) / dilation, size);
    };
    first = below(low);
    end = below(high);
  }
};

// A `PoolTask` holds the parameters of `pool_kernel`.
struct PoolTask {
  Pooling kind;
  bool only_lowest;
  uint64_t count;
  std::byte* out;
  const std::byte* in;
  Side sides[3];
  // This gives the offset of a result's input plane, and where its window starts on each side.
  StridedIndexer<4> window_starts;
};

// Each thread computes one result by looping over its window.
template <class T>
__global__ void __launch_bounds__(kThreads) pool_kernel(const __grid_constant__ PoolTask task) {
  const uint64_t position = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (position >= task.count) return;
  T& out = reinterpret_cast<T*>(task.out)[position];
  if (task.only_lowest && widen(out) != -largest(T{})) return;
  int64_t at[4], steps[3];
  task.window_starts.locate(position, at);
  const T* in = reinterpret_cast<const T*>(task.in) + at[0];
  int first[3], end[3];
  float counted = 1;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Side& side = task.sides[i];
    const int64_t start = at[1 + i] - side.before;
    if (task.kind == Pooling::kAverageWithPadding) {
      side.taps(start, -side.before, side.extent + side.after, first[i], end[i]);
      counted *= end[i] - first[i];
    }
    side.taps(start, 0, side.extent, first[i], end[i]);
    if (task.kind == Pooling::kAverage) counted *= end[i] - first[i];
    in += start * side.stride;
    steps[i] = side.dilation * side.stride;
  }
  const bool largest_wins = task.kind == Pooling::kMax;
  float total = largest_wins ? -INFINITY : 0;
  for (int z = first[0]; z < end[0]; ++z) {
    for (int y = first[1]; y < end[1]; ++y) {
      for (int x = first[2]; x < end[2]; ++x) {
        const float value = widen(in[z * steps[0] + y * steps[1] + x * steps[2]]);
        total = largest_wins ? math::maximum(total, value) : total + value;
      }
    }
  }
  out = lower<T>(total / counted);
}

}  // namespace

void pool(Pooling kind, const View& out, const View& x, const Window& window, bool only_lowest,
          OpQueue& queue) {
  const int unused = 5 - x.rank;
  Walk walk;
  for (int axis = out.rank; axis-- > 0;) {
    Walk::Axis along{out.shape[axis], {axis < 2 ? x.strides[axis] : 0}};
    if (axis >= 2) along.strides[unused + axis - 1] = window.stride[axis - 2];
    walk.add(along);
  }
  if (!out.compact()) {  // The channels are the innermost axis.
    const auto channels = walk.axes.begin() + walk.rank - 1 - (out.shape[0] > 1);
    std::rotate(walk.axes.begin(), channels, channels + 1);
  }
  PoolTask task{kind,   only_lowest, uint64_t(out.size()),   out.data,
                x.data, {},          StridedIndexer<4>(walk)};
  for (int i = 0; i < x.rank - 2; ++i) {
    task.sides[unused + i] = {window.size[i],  window.dilation[i], window.before[i],
                              window.after[i], x.shape[2 + i],     x.strides[2 + i]};
  }
  with_type(x.dtype, [&]<class T>(T) {
    launch(pool_kernel<T>, task, divide_up(task.count, kThreads), queue);
  });
}

void load_pool_kernels() {
  preload(pool_kernel<float>, pool_kernel<Float16>, pool_kernel<BFloat16>);
}

}  // namespace hotrows::dense::gpu
