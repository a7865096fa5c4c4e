#include "cpu/apply.h"

#include "core/vectorise.h"
#include "cpu/prefetch.h"

namespace hotrows::cpu {
namespace {

HOTROWS_VECTORISED void add(float* __restrict sum, const float* __restrict term, float scale,
                            uint32_t dim) {
  for (uint32_t c = 0; c < dim; ++c) sum[c] = accumulate(sum[c], scale * term[c]);
}

// Sums gradients into `sum`, in the tree of core/optimizer.h. The rows after `sum` are scratch.
void sum_gradients(const Item* items, uint32_t count, uint32_t dim, float* sum) {
  std::fill_n(sum, dim, 0.0f);
  const uint32_t leaves = leaves_per_child(count);
  for (uint32_t at = 0; at < count; at += leaves) {
    if (leaves == 1) {
      add(sum, static_cast<const float*>(items[at].entry.values), items[at].entry.scale, dim);
    } else {
      sum_gradients(items + at, std::min(leaves, count - at), dim, sum + dim);
      add(sum, sum + dim, 1.0f, dim);
    }
  }
}

HOTROWS_VECTORISED void update_row(const RowsView rows, const StepRule rule, const Item& item,
                                   float* __restrict state, const float* __restrict gradient) {
  const RowRandom random(rule.number, item.key);
  with_type(rows.dtype, [&]<class T>(T) {
    T* __restrict row = rows.row<T>(item.slot);
    if (state) {
      for (uint32_t c = 0; c < rows.dim; ++c)
        row[c] = take_step(rule, row[c], state[c], gradient[c], random, c);
    } else {
      for (uint32_t c = 0; c < rows.dim; ++c) {
        float none = 0;
        row[c] = take_step(rule, row[c], none, gradient[c], random, c);
      }
    }
  });
}

HOTROWS_VECTORISED void put_row(const RowsView rows, const Item& item) {
  with_type(rows.dtype, [&]<class T>(T) {
    with_type(item.entry.dtype, [&]<class From>(From) {
      T* __restrict row = rows.row<T>(item.slot);
      const From* __restrict values = static_cast<const From*>(item.entry.values);
      for (uint32_t c = 0; c < rows.dim; ++c) row[c] = narrow<T>(widen(values[c]));
    });
  });
}

}  // namespace

void apply(const Step& step, Prepared& prepared) {
  const RowsView rows = step.table->rows();
  float* const state = step.kind == OpKind::kUpdate ? step.table->state() : nullptr;
  const std::vector<Item>& items = prepared.items;
  for (size_t begin = 0, end; begin < items.size(); begin = end) {
    const int64_t slot = items[begin].slot;
    for (end = begin + 1; end < items.size() && items[end].slot == slot;) ++end;
    if (end + kAhead < items.size()) {
      const Item& next = items[end + kAhead];
      prefetch(static_cast<std::byte*>(rows.data) + next.slot * rows.row_bytes(), rows.row_bytes());
      prefetch(next.entry.values, rows.dim * size_of(next.entry.dtype));
      if (state) prefetch(state + next.slot * rows.dim, rows.dim * sizeof(float));
    }
    if (step.kind == OpKind::kPut) {
      put_row(rows, items[end - 1]);
    } else {
      sum_gradients(&items[begin], end - begin, rows.dim, prepared.sums.data());
      update_row(rows, step.rule, items[begin], state ? state + slot * rows.dim : nullptr,
                 prepared.sums.data());
    }
  }
}

}  // namespace hotrows::cpu
