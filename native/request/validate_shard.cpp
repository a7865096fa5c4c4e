#include "request/validate_shard.h"

#include "base/format.h"

namespace hotrows {
namespace {

[[noreturn]] void reject_key(const Op& op, uint32_t position, uint32_t owner) {
  const Shard shard = op.table->settings().shard;
  throw Misrouted(
      concat("the key at position ", position, " belongs to shard ", owner, ", and this is shard ",
             shard.index, " of ", shard.count),
      {.advice = "give hotrows.connect the addresses of all the shards", .position = position});
}

}  // namespace

void check_stamp(const Table& table, uint64_t stamp) {
  if (!stamp || stamp == table.stamp) return;
  throw Conflict(concat("table ", quote(table.name()), " has another stamp than the request's"),
                 {.reason = "TABLE_REPLACED",
                  .advice = "see GetTable, and send it again",
                  .table = table.name()});
}

void check_key_ownership(const Op& op) {
  const Shard shard = op.table->settings().shard;
  for (uint32_t i = 0; i < op.selection.count; ++i) {
    const uint32_t owner = shard.owner_of_key(op.seeds()[i]);
    if (owner != shard.index && !op.is_padding_at(i)) reject_key(op, i, owner);
  }
}

void convert_ids_to_slots(Op& op, int64_t* ids) {
  constexpr int64_t kAbsentPadding = -1, kOutOfRange = -2;
  const Shard shard = op.table->settings().shard;
  const uint64_t num_rows = op.table->settings().num_rows;
  const Selection given = op.selection;
  for (uint32_t i = 0; i < given.count; ++i) {
    const uint64_t id = ids[i];
    const int64_t slot = id < num_rows ? shard.slot_of(id) : kOutOfRange;
    if (slot >= 0) {
      ids[i] = slot;
    } else if (given.is_padding(id)) {
      ids[i] = kAbsentPadding;
    } else if (slot == kOutOfRange) {
      ids[i] = kOutOfRange;
    } else {
      reject_key(op, i, id % shard.count);
    }
  }
  const uint64_t padding = given.padding;
  op.selection.padding = padding < num_rows ? shard.slot_of(padding) : kAbsentPadding;
}

}  // namespace hotrows
