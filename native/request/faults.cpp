#include "request/faults.h"

#include "request/op_groups.h"
#include "request/validate_values.h"

namespace hotrows {
namespace {

std::string describe_key(const Op& op, uint32_t position, Backend& backend) {
  if (op.strings) return quote(op.strings->texts[position]);
  const int64_t* at = op.keys + position;
  const int64_t key =
      op.table->id_mapping().id_at(op.ids_on_device ? download<int64_t>(backend, at, 1)[0] : *at);
  return format_key(key, op.unsigned_ids);
}

void check_device_inputs(const OpGroup& group, const OpContext& where, Backend& backend) {
  for (const Op& op : group.ops) {
    const Selection& selection = op.selection;
    where.check(op.table.get(), [&] {
      if (op.ids_on_device)
        check_ids(op, download<int64_t>(backend, op.keys, selection.count).data());
      if (op.weights_on_device && op.kind == OpKind::kUpdate)
        check_weights(op, download<float>(backend, selection.weights, selection.count).data());
    });
  }
  if (const Op& op = group.first(); op.values_on_device || op.values_staged)
    check_values(group, where, download<std::byte>(backend, op.values, group.bytes()).data());
}

void check_keys_were_found(const OpGroup& group, const OpContext& where, Backend& backend) {
  const Op* first = nullptr;
  uint32_t absent = 0;
  for (const Op& op : group.ops) {
    if (op.table->keyed() && op.needs_every_id()) absent += op.counters.absent;
    if (absent && !first) first = &op;
  }
  if (!first) return;
  const uint32_t at = first->counters.first_absent, position = first->column.first_id + at;
  where.check(first->table.get(), [&] {
    throw KeyNotFound(
        concat("key ", describe_key(*first, at, backend), " at position ", position, " is absent",
               absent > 1 ? concat(" (as are ", absent - 1, " more)") : ""),
        {.advice = "put it first, or use missing='init' or missing='skip'",
         .position = position,
         .count = absent});
  });
}

void check_rows_fit_dtype(const OpGroup& group, const OpContext& where, Backend& backend) {
  const Op& first = group.first();
  if (!first.reads() || first.dtype == DType::kFloat32) return;
  const auto rows = download<std::byte>(backend, first.rows, group.bytes());
  const size_t at = first_infinite(rows.data(), first.dtype, group.elements());
  if (at == group.elements()) return;
  const Op& op = group.op_of_element(at);
  const uint32_t bag = at / op.stride(), position = op.column.index * op.selection.bags + bag;
  where.check(op.table.get(), [&] {
    throw InvalidRequest(
        concat(op.kind == OpKind::kPool ? "the bag" : "key " + describe_key(op, bag, backend),
               " at position ", position, " has a value, in column ", at % op.table->shape().dim,
               ", that is out of range for ", name_of(op.dtype), ", which ends at ",
               largest(op.dtype)),
        {.reason = "VALUE_OUT_OF_RANGE", .advice = "read it as float32", .position = position});
  });
}

}  // namespace

void explain_fault(const Job& job, Backend& backend) {
  for (const auto check : {check_device_inputs, check_keys_were_found, check_rows_fit_dtype}) {
    for (const OpGroup& group : job.groups) check(group, {group.index, job.groups.size()}, backend);
  }
  reject_changed_array();
}

}  // namespace hotrows
