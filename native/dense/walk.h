// The order in which to visit several arrays together, in as few axes as can be.
#pragma once

#include "dense/reductions.h"
#include "dense/view.h"

namespace hotrows::dense {

inline constexpr int kMaxOperands = 4;

struct Walk {
  using Offsets = std::array<int64_t, kMaxOperands>;
  struct Axis {
    int64_t extent = 1;
    Offsets strides{};
  };

  int rank = 0;
  std::array<Axis, kMaxRank> axes;  // The innermost first. Those past the rank have extent 1.

  void add(const Axis& axis);
  // Sorts the axes by the first operand's strides, and merges those that all cross evenly.
  void simplify();
  // The number of positions along the axes from this one outwards.
  int64_t count(int from = 0) const;
  Offsets offsets(int64_t position, int from = 0) const;
  // If an operand jumps along axis 0 but is contiguous along another, makes that one axis 1.
  bool find_transpose(int operand);
};

// Operand 0 is the result. The inputs are broadcast to its shape.
Walk walk_of_map(const View& out, std::span<const View> inputs);

// In both walks, operand 0 is the input and operand 1 the result.
struct Reduction {
  Walk kept, folded;
  Totals totals;
};
// `out` has the input's rank, and an extent of 1 along the axes to fold.
Reduction plan_reduction(ReduceOp op, const View& out, const View& in);

}  // namespace hotrows::dense
