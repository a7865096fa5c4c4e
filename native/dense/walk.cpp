#include "dense/walk.h"

#include <algorithm>
#include <utility>

namespace hotrows::dense {

void Walk::add(const Axis& axis) {
  if (axis.extent != 1) axes[rank++] = axis;
}

void Walk::simplify() {
  const auto step = [](const Axis& axis) {
    return axis.strides[0] ? std::abs(axis.strides[0]) : INT64_MAX;
  };
  // This is an insertion sort, which is stable and allocates nothing.
  for (auto axis = axes.begin(); axis < axes.begin() + rank; ++axis) {
    std::rotate(std::ranges::upper_bound(axes.begin(), axis, step(*axis), {}, step), axis,
                axis + 1);
  }
  int last = 0;
  for (int next = 1; next < rank; ++next) {
    const Axis outer = std::exchange(axes[next], {});
    Axis& inner = axes[last];
    const auto continues = [&](int64_t near, int64_t far) { return near * inner.extent == far; };
    if (std::ranges::equal(inner.strides, outer.strides, continues)) {
      inner.extent *= outer.extent;
    } else {
      axes[++last] = outer;
    }
  }
  rank = last + 1;
}

int64_t Walk::count(int from) const {
  int64_t product = 1;
  for (int axis = from; axis < rank; ++axis) product *= axes[axis].extent;
  return product;
}

Walk::Offsets Walk::offsets(int64_t position, int from) const {
  Offsets sum{};
  for (int axis = from; axis < rank && position; ++axis) {
    const int64_t index = position % axes[axis].extent;
    position /= axes[axis].extent;
    for (int i = 0; i < kMaxOperands; ++i) sum[i] += index * axes[axis].strides[i];
  }
  return sum;
}

bool Walk::find_transpose(int operand) {
  if (std::abs(axes[0].strides[operand]) <= 1) return false;
  for (int axis = 1; axis < rank; ++axis) {
    if (axes[axis].strides[operand] != 1) continue;
    std::rotate(axes.begin() + 1, axes.begin() + axis, axes.begin() + axis + 1);
    return true;
  }
  return false;
}

Walk walk_of_map(const View& out, std::span<const View> inputs) {
  Walk walk;
  for (int back = 1; back <= out.rank; ++back) {
    Walk::Axis axis{out.shape[out.rank - back], {out.strides[out.rank - back]}};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int own = inputs[i].rank - back;
      if (own >= 0 && inputs[i].shape[own] != 1) axis.strides[i + 1] = inputs[i].strides[own];
    }
    walk.add(axis);
  }
  walk.simplify();
  return walk;
}

Reduction plan_reduction(ReduceOp op, const View& out, const View& in) {
  Reduction plan;
  for (int axis = in.rank; axis-- > 0;) {
    const bool kept = out.shape[axis] == in.shape[axis];
    (kept ? plan.kept : plan.folded)
        .add({in.shape[axis], {in.strides[axis], kept ? out.strides[axis] : 0}});
  }
  plan.kept.simplify();
  plan.folded.simplify();
  plan.totals = {out.data, out.dtype, op == ReduceOp::kMean ? float(plan.folded.count()) : 1};
  return plan;
}

}  // namespace hotrows::dense
