// This file implements the matmul that is used where cuBLASLt cannot be. It accepts any strides,
// and does not use tensor cores.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

constexpr int kTile = 128, kDepth = 8, kLoads = kTile * kDepth / kThreads;
// The padding spreads a column over the banks of shared memory, and keeps rows aligned.
constexpr int kPitch = kTile + 4;

// `Lines` describes the rows of A or the columns of B, so that one loader serves both matrices.
struct Lines {
  const std::byte* data;
  int64_t count, batch_stride, line_stride, depth_stride;
};

// A `MatmulTask` holds the parameters of `matmul_kernel`.
struct MatmulTask {
  Lines a, b;
  int64_t depth;
  std::byte* out;
  const std::byte* bias;
  Activation activation;
  Divisor across, down;  // The number of tiles in each direction.
};

// A `Loader` moves one thread's part of a matrix into shared memory, kDepth steps of the inner
// dimension at a time. `fetch` loads the values into registers, and `store` writes them to shared
// memory.
template <class T>
class Loader {
 public:
  __device__ Loader(const Lines& lines, int64_t batch, int64_t first, int64_t depth)
      : depth_left_(depth), advance_(kDepth * lines.depth_stride) {
    // Neighbouring threads load neighbouring addresses, so that the loads coalesce.
    const bool by_depth = lines.depth_stride == 1;
    line_ = by_depth ? threadIdx.x / kDepth : threadIdx.x % 32;
    k_ = by_depth ? threadIdx.x % kDepth : threadIdx.x / 32;
    lines_left_ = min(lines.count - first - line_, int64_t{kTile});
    step_ = 32 * lines.line_stride;
    next_ = reinterpret_cast<const T*>(lines.data) + batch * lines.batch_stride +
            (first + line_) * lines.line_stride + k_ * lines.depth_stride;
  }

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      held_[i] = 32 * i < lines_left_ && k_ < depth_left_ ? next_[i * step_] : T{};
    next_ += advance_;
    depth_left_ -= kDepth;
  }
  __device__ void store(float (&slice)[kDepth][kPitch]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) slice[k_][line_ + 32 * i] = widen(held_[i]);
  }

 private:
  const T* next_;
  int64_t depth_left_, advance_, step_;
  int line_, k_, lines_left_;
  T held_[kLoads];
};

// Returns the ith of a thread's eight rows or columns, which are two groups of four, half a tile
// apart.
__device__ int tile_offset(int thread, int i) { return 4 * thread + i % 4 + i / 4 * (kTile / 2); }

// Each block computes a 128 x 128 tile of the result, and each thread keeps 8 x 8 of its sums in
// registers. The inputs pass through double-buffered shared memory.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    matmul_kernel(const __grid_constant__ MatmulTask task) {
  __shared__ alignas(16) float a[2][kDepth][kPitch], b[2][kDepth][kPitch];
  const uint64_t band = task.across.into(blockIdx.x), batch = task.down.into(band);
  const int64_t left = (blockIdx.x - band * task.across.value) * kTile;
  const int64_t top = (band - batch * task.down.value) * kTile;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  Loader<T> rows(task.a, batch, top, task.depth), columns(task.b, batch, left, task.depth);

  float sums[8][8] = {};
  rows.fetch();
  columns.fetch();
  int side = 0;
  for (int64_t done = 0; done < task.depth; done += kDepth, side ^= 1) {
    rows.store(a[side]);
    columns.store(b[side]);
    __syncthreads();
    rows.fetch();  // The next values are loaded while the current ones are multiplied.
    columns.fetch();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      Pack<float, 4> from_a[2], from_b[2];
      for (int half = 0; half < 2; ++half) {
        from_a[half] =
            reinterpret_cast<const Pack<float, 4>&>(a[side][k][tile_offset(y, 4 * half)]);
        from_b[half] =
            reinterpret_cast<const Pack<float, 4>&>(b[side][k][tile_offset(x, 4 * half)]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j)
          sums[i][j] = fmaf(from_a[i / 4].values[i % 4], from_b[j / 4].values[j % 4], sums[i][j]);
      }
    }
  }

  T* out = reinterpret_cast<T*>(task.out) + batch * task.a.count * task.b.count;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int64_t column = left + tile_offset(x, j);
    if (column >= task.b.count) continue;
    const float bias = task.bias ? widen(reinterpret_cast<const T*>(task.bias)[column]) : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t row = top + tile_offset(y, i);
      if (row < task.a.count)
        out[row * task.b.count + column] = lower<T>(activate(task.activation, sums[i][j] + bias));
    }
  }
}

}  // namespace

void tiled_matmul(const Matmul& product, OpQueue& queue) {
  const View &a = product.a, &b = product.b;
  const MatmulTask task{{a.data, a.shape[1], a.strides[0], a.strides[1], a.strides[2]},
                        {b.data, b.shape[2], b.strides[0], b.strides[2], b.strides[1]},
                        a.shape[2],
                        product.out.data,
                        product.bias ? product.bias->data : nullptr,
                        product.activation,
                        Divisor(divide_up(b.shape[2], kTile)),
                        Divisor(divide_up(a.shape[1], kTile))};
  with_type(a.dtype, [&]<class T>(T) {
    launch(matmul_kernel<T>, task, task.across.value * task.down.value * product.out.shape[0],
           queue);
  });
}

void load_matmul_kernels() {
  preload(matmul_kernel<float>, matmul_kernel<Float16>, matmul_kernel<BFloat16>);
}

}  // namespace hotrows::dense::gpu
