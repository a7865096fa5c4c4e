#include "request/op_groups.h"

#include <numeric>

#include "request/validate_shapes.h"
#include "request/validate_values.h"

namespace hotrows {
namespace {

using Tables = std::span<const std::shared_ptr<Table>>;

void check_features_table(const OpRequest& request, const Table& table, const Table& first) {
  check_table_suits(request, table);
  if (table.shape().dim == first.shape().dim) return;
  throw InvalidRequest(concat("its dim is ", table.shape().dim, ", but that of table ",
                              quote(first.name()), " is ", first.shape().dim),
                       {.advice = "use one Features op for each dim"});
}

// Validates the lengths of `whole`, which has the ids of all the tables. Returns each table's
// number of ids.
std::vector<uint64_t> count_ids(const Tensor& lengths, const Op& whole, const OpContext& where,
                                Tables tables) {
  std::vector<double> sums(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    where.check(tables[i].get(),
                [&] { sums[i] = sum_of_lengths(lengths, i, whole.selection.bags); });
  }
  where.check(tables.size() == 1 ? tables[0].get() : nullptr, [&] {
    check_sum_of_lengths(std::accumulate(sums.begin(), sums.end(), 0.0), whole.selection.count);
  });
  return {sums.begin(), sums.end()};
}

// Does the same for lengths on the device, and points `whole` to their offsets. Bad lengths are
// rejected here, so no other kernel ever sees their offsets.
std::vector<uint64_t> count_ids_on_device(const Tensor& lengths, Op& whole, const OpContext& where,
                                          Tables tables, const ValidationContext& context,
                                          Job& job) {
  const Memory staged = context.staging.take((tables.size() + 1) * sizeof(uint64_t));
  const std::span sums(reinterpret_cast<uint64_t*>(staged.get()), tables.size());
  uint64_t* const has_long_bag = sums.data() + sums.size();
  *has_long_bag = 0;
  const Memory& offsets = job.bag_memory.emplace_back(
      context.backend.scan_lengths(reinterpret_cast<const int64_t*>(lengths.data.data()),
                                   whole.selection.bags, sums, has_long_bag));
  whole.offsets_on_device = true;
  whole.may_have_long_bag = *has_long_bag;
  whole.selection.offsets = reinterpret_cast<const uint32_t*>(offsets.get());
  if (std::accumulate(sums.begin(), sums.end(), uint64_t{0}) == whole.selection.count)
    return {sums.begin(), sums.end()};
  // The host's checks find the cause, so that the message is the same wherever the lengths were.
  const auto bytes = download<std::byte>(context.backend, lengths.data.data(), lengths.data.size());
  Tensor copy = lengths;
  copy.data = bytes;
  count_ids(copy, whole, where, tables);
  reject_changed_array();
}

// Appends an Op for each table that is not null. `counts` has each table's number of ids.
void add_columns(const Op& whole, Tables tables, std::span<const uint64_t> counts, Job& job) {
  for (uint32_t i = 0, first_id = 0; i < tables.size(); first_id += counts[i++]) {
    if (!tables[i]) continue;
    Op& op = job.ops.emplace_back(whole);
    op.table = tables[i];
    op.column.index = i;
    op.column.first_id = first_id;
    op.selection.count = counts[i];
    if (op.selection.offsets) op.selection.offsets += i * (size_t{op.selection.bags} + 1);
  }
}

}  // namespace

void add_op_group(OpRequest& request, const OpContext& where, Tables tables,
                  const ValidationContext& context, Job& job) {
  if (tables.empty()) where.check(nullptr, reject_no_tables);
  const auto first =
      std::ranges::find_if(tables, [](const auto& table) { return table != nullptr; });
  if (first == tables.end()) return;
  for (const auto& table : tables) {
    if (request.features && table)
      where.check(table.get(), [&] { check_features_table(request, *table, **first); });
  }
  Op whole;
  where.check(request.features ? nullptr : first->get(),
              [&] { whole = validate_shapes(request, *first); });

  const size_t start = job.ops.size();
  if (request.lengths && request.lengths->on_device) {
    const auto counts = count_ids_on_device(*request.lengths, whole, where, tables, context, job);
    add_columns(whole, tables, counts, job);
  } else if (!request.features) {
    job.ops.push_back(std::move(whole));
  } else if (request.lengths) {
    add_columns(whole, tables, count_ids(*request.lengths, whole, where, tables), job);
  } else {
    add_columns(whole, tables, std::vector<uint64_t>(tables.size(), whole.selection.bags), job);
  }
  const std::span ops = std::span(job.ops).subspan(start);
  const bool reports_found = ops[0].reads() && std::ranges::any_of(ops, &Op::may_lack_ids);
  for (Op& op : ops) op.reports_found = reports_found;
  job.groups.push_back({where.index, ops});
}

void check_values(const OpGroup& group, const OpContext& where, const void* values) {
  const size_t at = first_invalid_value(group.first(), values, group.elements());
  if (at == group.elements()) return;
  const Op& op = group.op_of_element(at);
  where.check(op.table.get(), [&] { reject_value(op, values, at); });
}

void reject_no_tables() { throw InvalidRequest("Features needs at least one table"); }

void reject_changed_array() {
  throw InvalidRequest("an array on the GPU held a bad id or value, and changed during the call");
}

}  // namespace hotrows
