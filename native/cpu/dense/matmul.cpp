// This file implements matrix multiplication on the CPU. Blocks of both matrices are packed as
// float32 into panels that stay in the caches, and each pair of panels is multiplied in registers.
#include <algorithm>

#include "base/vectorise.h"
#include "cpu/dense/kernels.h"

namespace hotrows::dense::cpu {
namespace {

constexpr int64_t kRows = 6, kColumns = 16;  // These sums fill twelve of AVX2's sixteen registers.
constexpr int64_t kBlockRows = 64 * kRows, kBlockColumns = 32 * kColumns, kBlockDepth = 256;

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

__attribute__((always_inline)) inline void multiply(const float* a, const float* b, int64_t depth,
                                                    float* sums, int64_t pitch) {
  using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
  Eight held[kRows][2] = {};
  for (int64_t k = 0; k < depth; ++k, a += kRows, b += kColumns) {
    const Eight left = reinterpret_cast<const Eight*>(b)[0];
    const Eight right = reinterpret_cast<const Eight*>(b)[1];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      held[row][0] += a[row] * left;
      held[row][1] += a[row] * right;
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    reinterpret_cast<Eight*>(sums + row * pitch)[0] += held[row][0];
    reinterpret_cast<Eight*>(sums + row * pitch)[1] += held[row][1];
  }
}

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) void multiply_fused(const float* a, const float* b,
                                                        int64_t depth, float* sums, int64_t pitch) {
  multiply(a, b, depth, sums, pitch);
}
#endif

void multiply_panels(const float* a, const float* b, int64_t depth, float* sums, int64_t pitch) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return multiply_fused(a, b, depth, sums, pitch);
#endif
  multiply(a, b, depth, sums, pitch);
}

// Packs `lines` rows of a, or columns of b, into panels of kWidth lines. The last panel is padded
// with zeros.
template <int64_t kWidth, class T>
HOTROWS_VECTORISED void pack(float* to, const T* from, int64_t lines, int64_t line_stride,
                             int64_t depth, int64_t depth_stride) {
  for (int64_t line = 0; line < lines; line += kWidth) {
    const int64_t width = std::min(kWidth, lines - line);
    if (width < kWidth) std::fill_n(to, kWidth * depth, 0.0f);
    for (int64_t k = 0; k < depth; ++k, to += kWidth) {
      const T* values = from + line * line_stride + k * depth_stride;
      if (width == kWidth && line_stride == 1) {
        for (int64_t i = 0; i < kWidth; ++i) to[i] = widen(values[i]);
      } else {
        for (int64_t i = 0; i < width; ++i) to[i] = widen(values[i * line_stride]);
      }
    }
  }
}

template <class T>
HOTROWS_VECTORISED void finish_row(T* out, float* sums, const T* bias, Activation activation,
                                   int64_t count) {
  for (int64_t i = 0; bias && i < count; ++i) sums[i] += widen(bias[i]);
  for (int64_t i = 0; i < count; ++i) out[i] = lower<T>(activate(activation, sums[i]));
}

// A `Multiplier` computes one matmul block by block, and owns the packing buffers.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Matmul& product)
      : product_(product),
        m_(product.out.shape[1]),
        n_(product.out.shape[2]),
        k_(product.a.shape[2]),
        height_(round_up(std::min(m_, kBlockRows), kRows)),
        pitch_(round_up(std::min(n_, kBlockColumns), kColumns)),
        a_(height_ * std::min(k_, kBlockDepth)),
        b_(pitch_ * std::min(k_, kBlockDepth)),
        sums_(height_ * pitch_) {}

  void run() {
    for (int64_t batch = 0; batch < product_.out.shape[0]; ++batch) {
      for (int64_t top = 0; top < m_; top += kBlockRows) {
        for (int64_t left = 0; left < n_; left += kBlockColumns) block(batch, top, left);
      }
    }
  }

 private:
  static T* at(const View& matrix, int64_t batch, int64_t row, int64_t column) {
    const Axes& strides = matrix.strides;
    return reinterpret_cast<T*>(matrix.data) + batch * strides[0] + row * strides[1] +
           column * strides[2];
  }

  void block(int64_t batch, int64_t top, int64_t left) {
    const View &a = product_.a, &b = product_.b;
    const int64_t rows = std::min(kBlockRows, m_ - top);
    const int64_t columns = std::min(kBlockColumns, n_ - left);
    std::ranges::fill(sums_, 0.0f);
    for (int64_t k = 0; k < k_; k += kBlockDepth) {
      const int64_t depth = std::min(kBlockDepth, k_ - k);
      pack<kRows>(a_.data(), at(a, batch, top, k), rows, a.strides[1], depth, a.strides[2]);
      pack<kColumns>(b_.data(), at(b, batch, k, left), columns, b.strides[2], depth, b.strides[1]);
      for (int64_t column = 0; column < columns; column += kColumns) {
        poll_.advance(rows * depth);
        for (int64_t row = 0; row < rows; row += kRows) {
          multiply_panels(&a_[row * depth], &b_[column * depth], depth,
                          &sums_[row * pitch_ + column], pitch_);
        }
      }
    }
    const T* bias = product_.bias ? reinterpret_cast<T*>(product_.bias->data) + left : nullptr;
    for (int64_t row = 0; row < rows; ++row) {
      poll_.advance(columns);
      finish_row(at(product_.out, batch, top + row, left), &sums_[row * pitch_], bias,
                 product_.activation, columns);
    }
  }

  const Matmul& product_;
  const int64_t m_, n_, k_, height_, pitch_;
  std::vector<float> a_, b_, sums_;
  CancellationPoll poll_;
};

}  // namespace

void matmul(const Matmul& product) {
  with_type(product.out.dtype, [&]<class T>(T) { Multiplier<T>(product).run(); });
}

}  // namespace hotrows::dense::cpu
