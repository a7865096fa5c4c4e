// This header plans the loops of elementwise ops and reductions over strided arrays.
#pragma once

#include "dense/reductions.h"
#include "dense/view.h"

namespace hotrows::dense {

inline constexpr int kMaxOperands = 4;

// A `Walk` is a loop nest that visits several arrays (operands) together, with as few axes as
// possible.
struct Walk {
  using Offsets = std::array<int64_t, kMaxOperands>;
  // An `Axis` is one loop of the nest, with each operand's stride along it.
  struct Axis {
    int64_t extent = 1;
    Offsets strides{};
  };

  int rank = 0;
  // The innermost axis is first. Axes beyond the rank have extent 1.
  std::array<Axis, kMaxRank> axes;

  void add(const Axis& axis);
  // Sorts the axes by the first operand's strides, and merges neighbouring axes that every operand
  // can cross with a single stride.
  void simplify();
  // Returns the number of positions in axis `from` and the axes outside it.
  int64_t count(int from = 0) const;
  Offsets offsets(int64_t position, int from = 0) const;
  // If the operand is strided along axis 0 but contiguous along another axis, this makes that axis
  // number 1 and returns true.
  bool find_transpose(int operand);
};

// Plans an elementwise op. Operand 0 is the result, and the inputs are broadcast to its shape.
Walk walk_of_map(const View& out, std::span<const View> inputs);

// A `Reduction` has one walk over the axes that are kept and one over the axes that are reduced. In
// both, operand 0 is the input and operand 1 the result.
struct Reduction {
  Walk kept, folded;
  Totals totals;
};
// `out` has the input's rank, and an extent of 1 along the axes to reduce.
Reduction plan_reduction(ReduceOp op, const View& out, const View& in);

}  // namespace hotrows::dense
