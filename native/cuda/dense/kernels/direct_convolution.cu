// This file implements direct 2-D convolution for filters that read a single channel. cuDNN turns a
// convolution into a matrix product, which for one channel has almost no depth and leaves the GPU
// nearly idle.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

constexpr int kLargest = 7;  // The largest height and width of a filter.
// A tile is kWidth pixels wide, and a thread computes kEach pixels of one column.
constexpr int kWidth = 64, kEach = 16;
constexpr int kBands = kThreads / kWidth, kHeight = kEach * kBands;
// Even a plane of one pixel takes a whole tile, so millions of them would make a kernel of seconds.
constexpr int64_t kMaxTiles = 1 << 19;

// A `FilterTask` holds the parameters of `filter_kernel`.
struct FilterTask {
  std::byte* out;
  const std::byte *in, *filters;
  int in_height, in_width, out_height, out_width, above, before, filter_width;
  Divisor across, down;  // The number of tiles in each direction.
  Divisor filters_count, filters_a_plane;
};

// Each block computes one tile of one output plane, for a filter of kRows rows. It loads the input
// tile into shared memory, with the rim of extra columns that the filter reaches on the right. Each
// thread then computes kEach vertically adjacent pixels.
template <class T, int kRows>
__global__ void __launch_bounds__(kThreads) filter_kernel(const __grid_constant__ FilterTask task) {
  constexpr int kTileRows = kHeight + kRows - 1;
  constexpr int kSteps = (kTileRows + kBands - 1) / kBands;
  constexpr int kRimRows = kThreads / 8, kRimSteps = (kTileRows + kRimRows - 1) / kRimRows;
  __shared__ float tile[kTileRows][kWidth + kLargest], weights[kRows * kLargest];
  const uint64_t band = task.across.into(blockIdx.x), plane = task.down.into(band);
  const int left = (blockIdx.x - band * task.across.value) * kWidth;
  const int top = (band - plane * task.down.value) * kHeight;
  const int x = threadIdx.x % kWidth, y = threadIdx.x / kWidth;
  const int rim_x = kWidth + threadIdx.x % 8, rim_y = threadIdx.x / 8;
  const bool on_rim = threadIdx.x % 8 < task.filter_width - 1;

  // All loads are issued before the first store to shared memory, so that their latencies overlap.
  const T* in = reinterpret_cast<const T*>(task.in) +
                task.filters_a_plane.into(plane) * task.in_height * task.in_width;
  const auto pixel = [&](int row, int column, bool wanted) {
    const unsigned in_y = top + row - task.above, in_x = left + column - task.before;
    const bool inside =
        wanted & (row < kTileRows) & (in_y < task.in_height) & (in_x < task.in_width);
    return inside ? in[in_y * task.in_width + in_x] : T{};
  };
  T body[kSteps], rim[kRimSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) body[i] = pixel(y + i * kBands, x, true);
#pragma unroll
  for (int i = 0; i < kRimSteps; ++i) rim[i] = pixel(rim_y + i * kRimRows, rim_x, on_rim);
  if (const int taps = kRows * task.filter_width; threadIdx.x < taps) {
    const uint64_t filter = plane - task.filters_count.into(plane) * task.filters_count.value;
    weights[threadIdx.x] =
        widen(reinterpret_cast<const T*>(task.filters)[filter * taps + threadIdx.x]);
  }
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (y + i * kBands < kTileRows) tile[y + i * kBands][x] = widen(body[i]);
  }
#pragma unroll
  for (int i = 0; i < kRimSteps; ++i) {
    if (on_rim && rim_y + i * kRimRows < kTileRows)
      tile[rim_y + i * kRimRows][rim_x] = widen(rim[i]);
  }
  __syncthreads();

  // Each value in a column of the tile is read once, and added to all of this thread's pixels that
  // it affects.
  float sums[kEach] = {};
#pragma unroll 1
  for (int dx = 0; dx < task.filter_width; ++dx) {
    float taps[kRows];
#pragma unroll
    for (int dy = 0; dy < kRows; ++dy) taps[dy] = weights[dy * task.filter_width + dx];
#pragma unroll
    for (int row = 0; row < kEach + kRows - 1; ++row) {
      const float value = tile[y * kEach + row][x + dx];
#pragma unroll
      for (int dy = 0; dy < kRows; ++dy) {
        if (row - dy >= 0 && row - dy < kEach)
          sums[row - dy] = fmaf(value, taps[dy], sums[row - dy]);
      }
    }
  }

  if (left + x >= task.out_width) return;
  const int first = top + y * kEach;
  T* out = reinterpret_cast<T*>(task.out) + (plane * task.out_height + first) * task.out_width +
           left + x;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i < task.out_height) out[i * task.out_width] = lower<T>(sums[i]);
  }
}

using Kernel = void (*)(FilterTask);

template <class T>
constexpr Kernel kByRows[kLargest] = {filter_kernel<T, 1>, filter_kernel<T, 2>, filter_kernel<T, 3>,
                                      filter_kernel<T, 4>, filter_kernel<T, 5>, filter_kernel<T, 6>,
                                      filter_kernel<T, 7>};

int64_t count_tiles(const View& out) {
  return out.shape[0] * out.shape[1] * divide_up(out.shape[2], kHeight) *
         divide_up(out.shape[3], kWidth);
}

}  // namespace

bool can_filter_directly(const Convolution& convolution) {
  const auto& [out, x, w, window, groups, tf32] = convolution;
  const std::vector<int64_t> ones{1, 1};
  // The kernel uses 32-bit offsets within a plane.
  const auto small = [](const View& v) { return v.shape[2] * v.shape[3] < INT32_MAX - kHeight; };
  return window.stride == ones && window.dilation == ones && w.shape[1] == 1 &&
         std::max(w.shape[2], w.shape[3]) <= kLargest && small(x) && small(out) && x.compact() &&
         w.compact() && out.compact() && count_tiles(out) <= kMaxTiles;
}

// A tile takes the same time however little of it is used, so cuDNN is faster on many small planes.
bool should_filter_directly(const Convolution& convolution, const OpQueue& queue) {
  const View& out = convolution.out;
  const int64_t tiles = count_tiles(out);
  return tiles <= 16 * queue.multiprocessors() || 3 * out.size() >= tiles * kHeight * kWidth;
}

void filter_directly(const Convolution& convolution, OpQueue& queue) {
  const auto& [out, x, w, window, groups, tf32] = convolution;
  const FilterTask task{out.data,
                        x.data,
                        w.data,
                        int(x.shape[2]),
                        int(x.shape[3]),
                        int(out.shape[2]),
                        int(out.shape[3]),
                        int(window.before[0]),
                        int(window.before[1]),
                        int(w.shape[3]),
                        Divisor(divide_up(out.shape[3], kWidth)),
                        Divisor(divide_up(out.shape[2], kHeight)),
                        Divisor(w.shape[0]),
                        Divisor(w.shape[0] / groups)};
  Kernel kernel = nullptr;
  const int64_t rows = w.shape[2];
  with_type(x.dtype, [&]<class T>(T) { kernel = kByRows<T>[rows - 1]; });
  launch(kernel, task, count_tiles(out), queue);
}

void load_filter_kernels() {
  for (int i = 0; i < kLargest; ++i)
    preload(kByRows<float>[i], kByRows<Float16>[i], kByRows<BFloat16>[i]);
}

}  // namespace hotrows::dense::gpu
