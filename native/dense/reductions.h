// This header defines the reduction ops, for both backends. To "fold" values is to combine them
// into one.
#pragma once

#include "dense/functions.h"

namespace hotrows::dense {

// A `ReduceOp` says how a reduction combines values.
enum class ReduceOp : uint8_t { kSum, kMean, kMax, kMin };

// `Total<T>` is the accumulator type for values of type T.
template <class T>
using Total = std::conditional_t<kIsFloat<T>, float, int64_t>;

// Calls `use(identity, combine)` with the op's identity element and its binary function.
HOTROWS_NO_EXEC_CHECK
template <class S, class Use>
HOTROWS_HOST_DEVICE void with_fold(ReduceOp op, Use use) {
  using Limits = std::numeric_limits<S>;
  constexpr S kHighest = kIsFloat<S> ? Limits::infinity() : Limits::max();
  constexpr S kLowest = kIsFloat<S> ? -kHighest : Limits::min();
  if (op == ReduceOp::kMax) {
    use(kLowest, [](S a, S b) { return math::maximum(a, b); });
  } else if (op == ReduceOp::kMin) {
    use(kHighest, [](S a, S b) { return math::minimum(a, b); });
  } else {
    use(S{0}, [](S a, S b) -> S { return math::wrapping(a) + math::wrapping(b); });
  }
}

// `Totals` is the output array of a reduction. It converts accumulators to the result's dtype.
struct Totals {
  std::byte* data;
  DType dtype;
  // Floats are divided by this before rounding, because a mean may fit the dtype when its sum does
  // not.
  float divisor;

  template <class S>
  HOTROWS_HOST_DEVICE void set(int64_t at, S total) const {
    if constexpr (kIsFloat<S>) {
      with_type(dtype,
                [&]<class T>(T) { reinterpret_cast<T*>(data)[at] = lower<T>(total / divisor); });
    } else if (dtype == DType::kInt64) {
      reinterpret_cast<int64_t*>(data)[at] = total;
    } else if (dtype == DType::kInt32) {
      reinterpret_cast<int32_t*>(data)[at] = static_cast<int32_t>(total);
    } else {
      reinterpret_cast<Bool*>(data)[at] = total != 0;
    }
  }
};

}  // namespace hotrows::dense
