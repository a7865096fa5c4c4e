// This file implements reductions on the CPU.
#include <algorithm>

#include "base/vectorise.h"
#include "cpu/dense/kernels.h"
#include "dense/walk.h"

namespace hotrows::dense::cpu {
namespace {

constexpr int64_t kLanes = 32;

// Floats are accumulated in double, because one CPU thread adds far more values in sequence than a
// GPU thread does, too many for float32's precision.
template <class T>
using Sum = std::conditional_t<kIsFloat<T>, double, int64_t>;

// Combines value i into totals[i % width], for `count` values.
template <class T>
HOTROWS_VECTORISED void fold_runs(ReduceOp op, Sum<T>* __restrict totals, int64_t width,
                                  const T* values, int64_t count) {
  with_fold<Sum<T>>(op, [&](auto, auto combine) {
    for (; count > 0; count -= width, values += width) {
      for (int64_t i = 0, end = std::min(width, count); i < end; ++i)
        totals[i] = combine(totals[i], lift(values[i]));
    }
  });
}

// A `Reducer` runs one reduction, with its inner loop along either a reduced axis or a kept one.
template <class T>
class Reducer {
 public:
  Reducer(ReduceOp op, const Reduction& plan, const T* in) : op_(op), plan_(plan), in_(in) {
    with_fold<Sum<T>>(op, [&](auto identity, auto) { identity_ = identity; });
  }

  // Computes one result at a time, in kLanes partial totals so that the loop vectorises.
  void along_folded() {
    const Walk::Axis& inner = plan_.folded.axes[0];
    const int64_t lanes = std::min(kLanes, inner.extent);
    for (int64_t result = 0, results = plan_.kept.count(); result < results; ++result) {
      const Walk::Offsets at = plan_.kept.offsets(result);
      std::fill_n(totals_, lanes, identity_);
      for (int64_t row = 0, rows = plan_.folded.count(1); row < rows; ++row) {
        const T* first = in_ + at[0] + plan_.folded.offsets(row, 1)[0];
        for (int64_t done = 0; done < inner.extent; done += kRun) {
          fold(lanes, first + done * inner.strides[0], inner.strides[0],
               std::min(kRun, inner.extent - done));
        }
      }
      with_fold<Sum<T>>(op_, [&](auto total, auto combine) {
        for (int64_t lane = 0; lane < lanes; ++lane) total = combine(total, totals_[lane]);
        plan_.totals.set(at[1], total);
      });
    }
  }

  // Computes up to kRun neighbouring results at a time.
  void along_kept() {
    const Walk::Axis& inner = plan_.kept.axes[0];
    for (int64_t row = 0, rows = plan_.kept.count(1); row < rows; ++row) {
      const Walk::Offsets at = plan_.kept.offsets(row, 1);
      for (int64_t done = 0; done < inner.extent; done += kRun) {
        const int64_t count = std::min(kRun, inner.extent - done);
        const T* first = in_ + at[0] + done * inner.strides[0];
        std::fill_n(totals_, count, identity_);
        for (int64_t i = 0, values = plan_.folded.count(); i < values; ++i)
          fold(count, first + plan_.folded.offsets(i)[0], inner.strides[0], count);
        for (int64_t i = 0; i < count; ++i)
          plan_.totals.set(at[1] + (done + i) * inner.strides[1], totals_[i]);
      }
    }
  }

 private:
  void fold(int64_t width, const T* first, int64_t stride, int64_t count) {
    poll_.advance(count);
    fold_runs<T>(op_, totals_, width, contiguous(first, stride, count, spare_), count);
  }

  const ReduceOp op_;
  const Reduction& plan_;
  const T* const in_;
  Sum<T> identity_, totals_[kRun];
  T spare_[kRun];
  CancellationPoll poll_;
};

}  // namespace

void reduce(ReduceOp op, const View& out, const View& in) {
  const Reduction plan = plan_reduction(op, out, in);
  const Walk::Axis &kept = plan.kept.axes[0], &folded = plan.folded.axes[0];
  // The longer axis becomes the inner loop. If both are long enough, the one with the smaller
  // stride does.
  const bool both_long = std::min(kept.extent, folded.extent) >= kLanes;
  const bool along_kept = both_long ? std::abs(kept.strides[0]) < std::abs(folded.strides[0])
                                    : kept.extent > folded.extent;
  with_any_type(in.dtype, [&]<class T>(T) {
    Reducer<T> reducer(op, plan, reinterpret_cast<const T*>(in.data));
    along_kept ? reducer.along_kept() : reducer.along_folded();
  });
}

}  // namespace hotrows::dense::cpu
