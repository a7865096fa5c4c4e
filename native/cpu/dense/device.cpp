// This file implements the dense `Device` for the CPU.
#include "dense/device.h"

#include <algorithm>

#include "cpu/dense/block_pool.h"
#include "cpu/dense/kernels.h"

namespace hotrows::dense {
namespace {

// Copies in pieces, because a large copy to new memory takes hundreds of milliseconds.
void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, CancellationPoll& poll) {
  constexpr size_t kPiece = size_t{16} << 20;
  for (size_t done = 0; done < bytes; done += kPiece) {
    const size_t piece = std::min(kPiece, bytes - done);
    poll.advance(piece);
    memcpy(to + done, from + done, piece);
  }
}

template <class T>
void sum_rows_of(const View& out, const View& in, const int64_t* rows, const int64_t* ends) {
  const int64_t inner = out.shape[2];
  std::vector<float> sums(inner);
  T* to = reinterpret_cast<T*>(out.data);
  for (int64_t outer = 0; outer < out.shape[0]; ++outer) {
    const T* from = reinterpret_cast<const T*>(in.data) + outer * in.shape[1] * inner;
    for (int64_t row = 0; row < out.shape[1]; ++row, to += inner) {
      std::ranges::fill(sums, 0.0f);
      for (int64_t at = ends[row]; at < ends[row + 1]; ++at) {
        for (int64_t i = 0; i < inner; ++i) sums[i] += widen(from[rows[at] * inner + i]);
      }
      for (int64_t i = 0; i < inner; ++i) to[i] = lower<T>(sums[i]);
    }
  }
}

// `CpuDevice` runs dense ops synchronously on the calling thread.
class CpuDevice final : public Device {
 public:
  Memory allocate(size_t bytes) override { return pool_.take(bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    CancellationPoll poll;
    copy_bytes(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes, poll);
  }

  void map(MapOp op, const View& out, std::span<const View> inputs) override {
    cpu::map(op, out, inputs);
  }
  void reduce(ReduceOp op, const View& out, const View& in) override { cpu::reduce(op, out, in); }
  void matmul(const Matmul& product) override { cpu::matmul(product); }

  void take(const View& out, const View& in, const int64_t* rows) override {
    const size_t row_bytes = out.shape[2] * size_of(out.dtype);
    std::byte* to = out.data;
    CancellationPoll poll;
    for (int64_t outer = 0; outer < out.shape[0]; ++outer) {
      for (int64_t i = 0; i < out.shape[1]; ++i, to += row_bytes)
        copy_bytes(to, in.data + (outer * in.shape[1] + rows[i]) * row_bytes, row_bytes, poll);
    }
  }
  void sum_rows(const View& out, const View& in, const int64_t* rows,
                const int64_t* ends) override {
    with_type(out.dtype, [&]<class T>(T) { sum_rows_of<T>(out, in, rows, ends); });
  }

 private:
  cpu::BlockPool pool_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace hotrows::dense
