#include "cpu/read.h"

#include "core/vectorise.h"
#include "cpu/prefetch.h"

namespace hotrows::cpu {
namespace {

template <class T>
[[gnu::always_inline]] inline void look_ahead(const RowsView& rows, const Selection& selection,
                                              uint32_t position) {
  if (position + kAhead >= selection.count) return;
  const int64_t slot = selection.slots[position + kAhead];
  if (rows.has(slot)) prefetch(rows.row<T>(slot), rows.dim * sizeof(T));
}

template <class T, class Out>
void gather(const RowsView rows, const Selection selection, uint32_t first, uint32_t last,
            Out* __restrict out) {
  for (uint32_t i = first; i < last; ++i, out += rows.dim) {
    look_ahead<T>(rows, selection, i);
    if (!rows.has(selection.slots[i])) {
      std::fill_n(out, rows.dim, Out{});
      continue;
    }
    const T* __restrict row = rows.row<T>(selection.slots[i]);
    if constexpr (std::is_same_v<T, Out>) {
      memcpy(out, row, rows.dim * sizeof(T));
    } else {
      for (uint32_t c = 0; c < rows.dim; ++c) out[c] = narrow<Out>(widen(row[c]));
    }
  }
}

template <class T>
void pool(const RowsView rows, const Selection selection, uint32_t first, uint32_t last,
          float* __restrict out) {
  for (uint32_t bag = first; bag < last; ++bag, out += rows.dim) {
    std::fill_n(out, rows.dim, 0.0f);
    uint32_t counted = 0;
    for (uint32_t i = selection.begin(bag), end = selection.begin(bag + 1); i < end; ++i) {
      look_ahead<T>(rows, selection, i);
      if (!selection.counts(rows, selection.slots[i])) continue;
      const T* __restrict row = rows.row<T>(selection.slots[i]);
      if (selection.mode != Mode::kMax) {
        const float weight = selection.weights ? selection.weights[i] : 1.0f;
        for (uint32_t c = 0; c < rows.dim; ++c) out[c] += weight * widen(row[c]);
      } else if (counted == 0) {
        for (uint32_t c = 0; c < rows.dim; ++c) out[c] = widen(row[c]);
      } else {
        for (uint32_t c = 0; c < rows.dim; ++c) out[c] = std::max(out[c], widen(row[c]));
      }
      ++counted;
    }
    if (selection.mode == Mode::kMean && counted) {
      for (uint32_t c = 0; c < rows.dim; ++c) out[c] /= static_cast<float>(counted);
    }
  }
}

HOTROWS_VECTORISED void read_rows(const Op& op, const RowsView& rows, uint32_t first,
                                  uint32_t last) {
  const size_t at = size_t{first} * rows.dim;
  with_type(rows.dtype, [&]<class T>(T) {
    if (op.kind == OpKind::kPool) {
      return pool<T>(rows, op.selection, first, last, static_cast<float*>(op.rows) + at);
    }
    with_type(op.dtype, [&]<class Out>(Out) {
      gather<T>(rows, op.selection, first, last, static_cast<Out*>(op.rows) + at);
    });
  });
}

}  // namespace

void read(const Op& op, uint32_t first, uint32_t last) {
  const RowsView rows = op.table->rows();
  read_rows(op, rows, first, last);
  if (!op.found) return;
  for (uint32_t i = op.selection.begin(first), end = op.selection.begin(last); i < end; ++i) {
    op.found[i] = rows.has(op.selection.slots[i]);
  }
}

}  // namespace hotrows::cpu
