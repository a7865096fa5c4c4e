#include "cpu/read/read.h"

#include "base/vectorise.h"
#include "cpu/common/row.h"
#include "cpu/read/row_finder.h"

namespace hotrows::cpu {
namespace {

// Each pair of types is vectorised as a function of its own. When all of them are inlined into one
// function, the compiler runs out of registers and keeps the loops' counters on the stack.
template <class T, class Out>
HOTROWS_VECTORISED void gather(const ReadPart& part, Out* __restrict out) {
  const Op& op = *part.op;
  const uint32_t dim = op.table->shape().dim;
  RowFinder<T> finder(part);
  const size_t stride = op.stride();
  unsigned overflowed = 0;
  for (uint32_t i = part.first, last = part.last; i < last; ++i, out += stride) {
    const std::byte* stored = finder.row(i);
    if (!stored) {
      std::fill_n(out, dim, Out{});
    } else if constexpr (std::is_same_v<T, Out>) {
      memcpy(out, stored, dim * sizeof(T));
    } else {
      const Row<T> row(stored);
      // Tracking the largest magnitude costs less than checking each value for overflow.
      int32_t peak = 0;
      for (uint32_t c = 0; c < dim; ++c) {
        peak = std::max(peak, bit_cast<int32_t>(row[c]) & INT32_MAX);
        out[c] = round_to<Out>(row[c]);
      }
      if (std::is_same_v<Out, float> || bit_cast<float>(peak) <= largest(Out{})) continue;
      for (uint32_t c = 0; c < dim; ++c) out[c] = narrow_for_lookup<Out>(row[c], overflowed);
    }
  }
  if (overflowed) store_relaxed(*op.overflow, 1);
  finder.report();
}

// Pools the part's units into rows that are `stride` values apart. `counts` is null unless the
// units are segments.
template <class T>
HOTROWS_VECTORISED void pool(const ReadPart& part, float* __restrict out, size_t stride,
                             uint32_t* counts = nullptr) {
  const Op& op = *part.op;
  const uint32_t dim = op.table->shape().dim;
  const Selection selection = op.selection;
  RowFinder<T> finder(part);
  const float empty = counts && selection.mode == PoolingMode::kMax ? -INFINITY : 0.0f;
  for (uint32_t unit = part.first; unit < part.last; ++unit, out += stride) {
    std::fill_n(out, dim, empty);
    uint32_t counted = 0;
    for (uint32_t i = op.first_id_of(unit), end = op.first_id_of(unit + 1); i < end; ++i) {
      const std::byte* stored = finder.row(i);
      if (!stored) continue;
      const Row<T> row(stored);
      if (selection.mode != PoolingMode::kMax) {
        const float weight = selection.weights ? selection.weights[i] : 1.0f;
        for (uint32_t c = 0; c < dim; ++c) out[c] += weight * row[c];
      } else if (counted == 0) {
        widen_row<T>(stored, dim, out);
      } else {
        for (uint32_t c = 0; c < dim; ++c) out[c] = std::max(out[c], row[c]);
      }
      ++counted;
    }
    if (counts) {
      *counts++ = counted;
    } else if (selection.mode == PoolingMode::kMean && counted) {
      for (uint32_t c = 0; c < dim; ++c) out[c] /= static_cast<float>(counted);
    }
  }
  finder.report();
}

// Pools a few bags at a time in float32, and converts the results.
template <class T, class Out>
void pool_as(const ReadPart& part, Out* out) {
  Op& op = *part.op;
  const uint32_t dim = op.table->shape().dim;
  float pooled[kMaxDim];
  unsigned overflowed = 0;
  for (uint32_t first = part.first; first < part.last;) {
    const uint32_t bags = std::min(part.last - first, kMaxDim / dim);
    pool<T>(ReadPart::of(*part.job, op, first, first + bags), pooled, dim);
    for (const float* row = pooled; row < pooled + bags * dim; row += dim, out += op.stride()) {
      for (uint32_t c = 0; c < dim; ++c) out[c] = narrow_for_lookup<Out>(row[c], overflowed);
    }
    first += bags;
  }
  if (overflowed) store_relaxed(*op.overflow, 1);
}

}  // namespace

void pool_segments(const ReadPart& part, float* rows, uint32_t* counts) {
  const RowsView shape = part.op->table->shape();
  with_row_type(shape.dtype, [&]<class T>(T) { pool<T>(part, rows, shape.dim, counts); });
}

void combine_segments(const ReadPart& part, const float* rows, const uint32_t* counts) {
  const Op& op = *part.op;
  const SegmentCombiner combiner = part.combiner(rows, counts);
  const auto bags = part.bags();
  unsigned overflowed = 0;
  with_type(op.dtype, [&]<class Out>(Out) {
    for (uint32_t bag = bags.first; bag < bags.second; ++bag) {
      Out* const out = static_cast<Out*>(op.rows) + op.first_element() + bag * op.stride();
      for (uint32_t c = 0; c < combiner.dim; ++c) {
        if (float value; combiner.combine(bag - bags.first, c, value))
          out[c] = narrow_for_lookup<Out>(value, overflowed);
      }
    }
  });
  if (overflowed) store_relaxed(*op.overflow, 1);
}

void read(const ReadPart& part) {
  const Op& op = *part.op;
  const size_t at = op.first_element() + part.first * op.stride();
  with_row_type(op.table->shape().dtype, [&]<class T>(T) {
    with_type(op.dtype, [&]<class Out>(Out) {
      Out* const out = static_cast<Out*>(op.rows) + at;
      if (op.kind == OpKind::kLookup) {
        gather<T>(part, out);
      } else if constexpr (std::is_same_v<Out, float>) {
        pool<T>(part, out, op.stride());
      } else {
        pool_as<T>(part, out);
      }
    });
  });
}

}  // namespace hotrows::cpu
