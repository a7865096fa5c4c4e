// This file implements `take` and `sum_rows`, which gather the rows of a dense array on the GPU.
#include "cuda/dense/kernels/indexing.cuh"

namespace hotrows::dense::gpu {
namespace {

// A `RowsTask` holds the parameters of both kernels.
struct RowsTask {
  std::byte* out;
  const std::byte* in;
  const int64_t *rows, *ends;
  uint64_t count, in_rows;
  Divisor width, out_rows;

  // A `Position` locates one element of the output.
  struct Position {
    // `row` is the output row, and `in_offset` is the offset of the same column in the input's row
    // 0.
    uint64_t row, in_offset;
  };
  __device__ Position locate(uint64_t position) const {
    const uint64_t line = width.into(position), outer = out_rows.into(line);
    return {line - outer * out_rows.value, (outer * in_rows - line) * width.value + position};
  }
};

// Each thread copies one word of the output from the input row that `rows` names.
template <class T>
__global__ void __launch_bounds__(kThreads) take_kernel(const __grid_constant__ RowsTask task) {
  const uint64_t position = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (position >= task.count) return;
  const auto [row, offset] = task.locate(position);
  reinterpret_cast<T*>(task.out)[position] =
      reinterpret_cast<const T*>(task.in)[offset + task.rows[row] * task.width.value];
}

// Each thread computes one value of the output, by adding that column of the listed rows in order.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ RowsTask task) {
  const uint64_t position = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (position >= task.count) return;
  const auto [row, offset] = task.locate(position);
  float sum = 0;
  for (int64_t at = task.ends[row], end = task.ends[row + 1]; at < end; ++at)
    sum += widen(reinterpret_cast<const T*>(task.in)[offset + task.rows[at] * task.width.value]);
  reinterpret_cast<T*>(task.out)[position] = lower<T>(sum);
}

void run(void (*kernel)(RowsTask), const View& out, const View& in, const int64_t* rows,
         const int64_t* ends, uint64_t width, OpQueue& queue) {
  const uint64_t count = out.shape[0] * out.shape[1] * width;
  launch(kernel,
         {out.data, in.data, rows, ends, count, uint64_t(in.shape[1]), Divisor(width),
          Divisor(out.shape[1])},
         divide_up(count, kThreads), queue);
}

}  // namespace

void take(const View& out, const View& in, const int64_t* rows, OpQueue& queue) {
  const uint64_t bytes = out.shape[2] * size_of(out.dtype);
  const uint64_t width_bytes =
      alignment_of(bytes, alignment_of(in.data, alignment_of(out.data, 16)));
  void (*kernel)(RowsTask) = take_kernel<uint4>;
  if (width_bytes < 16) with_width(width_bytes, [&]<class T>(T) { kernel = take_kernel<T>; });
  run(kernel, out, in, rows, nullptr, bytes / width_bytes, queue);
}

void sum_rows(const View& out, const View& in, const int64_t* rows, const int64_t* ends,
              OpQueue& queue) {
  with_type(out.dtype,
            [&]<class T>(T) { run(sum_kernel<T>, out, in, rows, ends, out.shape[2], queue); });
}

void load_rows_kernels() {
  preload(take_kernel<uint8_t>, take_kernel<uint16_t>, take_kernel<uint32_t>, take_kernel<uint64_t>,
          take_kernel<uint4>, sum_kernel<float>, sum_kernel<Float16>, sum_kernel<BFloat16>);
}

}  // namespace hotrows::dense::gpu
