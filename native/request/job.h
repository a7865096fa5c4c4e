// A request that has been checked, with its inputs copied to where the device can read them.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/string_list.h"
#include "device/locate.h"
#include "device/staging_pool.h"
#include "request/admission.h"
#include "request/request.h"
#include "request/write_id.h"
#include "table/table.h"

namespace hotrows {

struct Op {
  // The ids of an op on a table with string keys. request/string_keys.h gives them their keys.
  struct Strings {
    StringList texts;
    std::optional<std::string> padding;
    int64_t *hashes, *keys;            // Both are among the job's inputs.
    KeyDictionary::Revision revision;  // As of which the keys were found.
  };

  OpKind kind;
  std::shared_ptr<Table> table;
  const int64_t* keys = nullptr;
  std::optional<Strings> strings;
  Selection selection;  // Its slots are the keys; a backend replaces those of a keyed table.
  // The rows of a put, the gradients of an update, or what a read returns: a row for each bag.
  DType dtype = DType::kFloat32;
  const void* values = nullptr;
  void* rows = nullptr;
  uint8_t* found = nullptr;  // Null if all are.
  std::vector<int64_t> shape;
  std::span<IdCounters> block_counters;  // In pinned memory. Empty if there is nothing to find out.
  // Where a kernel reports a value that `dtype` cannot hold. It writes an infinity in its place.
  uint32_t* overflow = nullptr;
  Missing missing = Missing::kInit;
  bool unsigned_ids = false;
  // Arrays that the caller keeps on the device are checked there.
  bool ids_on_device = false, values_on_device = false, weights_on_device = false;

  // What initial rows, stochastic rounding and the choice of a shard depend on, for each id.
  const int64_t* seeds() const { return strings ? strings->hashes : keys; }
  bool is_padding_at(uint32_t position) const {
    return strings ? strings->padding == strings->texts[position]
                   : selection.is_padding(keys[position]);
  }
  bool reads() const { return kind == OpKind::kLookup || kind == OpKind::kPool; }
  bool adds_keys() const {
    return table->keyed() && missing == Missing::kInit && !reads() && kind != OpKind::kDelete;
  }
  // Whether an id that the table lacks fails the job.
  bool needs_every_id() const {
    return table->keyed() ? missing == Missing::kError : missing != Missing::kSkip;
  }
  bool reports_found() const { return reads() && (selection.may_skip || !needs_every_id()); }
  // Whether a read's rows are anywhere but at their ids' places in the device's memory.
  bool indirect() const { return table->keyed() || table->on_host(); }

  size_t elements() const {
    return kind == OpKind::kDelete ? 0 : size_t{selection.bags} * table->shape().dim;
  }
  size_t bytes() const { return elements() * size_of(dtype); }
  size_t reply_bytes() const { return bytes() + size_t{reports_found()} * selection.count; }
  // Roughly, the bytes that running it moves.
  size_t work() const {
    return selection.count * (sizeof(int64_t) + table->shape().row_bytes()) + bytes();
  }
  // The largest magnitude that `values` may hold.
  float value_limit() const {
    const DType held = kind == OpKind::kPut ? table->shape().dtype : dtype;
    return held == DType::kInt8 ? kLargestInt8Value : largest(held);
  }

  IdCounters total_counters() const {
    IdCounters sum;
    for (const IdCounters& each : block_counters) sum.add(each);
    return sum;
  }
  // Of a read that is done: whether a reply needs its `found`.
  bool has_absent_ids() const {
    return found && (selection.has_padding || total_counters().absent);
  }
  RowLocator locator() const {
    const bool zeros = table->settings().init.kind == InitKind::kZeros;
    const uintptr_t initial = zeros ? reinterpret_cast<uintptr_t>(table->zero_row()) : kInitialRow;
    return {table->rows(), table->index(), table->cache(),
            table->keyed() && missing == Missing::kInit ? initial : kSkipped, table->on_host()};
  }
};

// All that one write does to one table.
struct Step {
  Table* table;
  OpKind kind;
  std::optional<double> lr;
  std::vector<const Op*> parts;
  uint32_t count = 0;  // Ids, over all parts.
  // In pinned memory: the table's size after a step that resizes it.
  uint32_t* size_after = nullptr;
  // In pinned memory: a kernel sets it if an update saturates.
  uint32_t* saturated = nullptr;
  // Set by the Executor: the step's place in its batch, the keys that its table lacked then, and
  // its rule.
  size_t index = 0;
  uint32_t new_keys = 0;
  StepRule rule{};

  bool resizes() const { return new_keys || kind == OpKind::kDelete; }
  // A batch is prepared against its tables as they were before it. These steps need that to be
  // exact, or would make it wrong for others, so they share their table with no other step.
  bool exclusive() const {
    const auto adds = [](const Op* op) { return op->adds_keys(); };
    return table->keyed() && (table->settings().string_keys || !std::ranges::all_of(parts, adds));
  }
};

enum class JobKind : uint8_t {
  kRead,
  kWrite,
  kWriteBarrier,  // Takes its turn among the writes, and holds back those after it.
};

// Belongs to whoever submitted it, who keeps it alive until it is done. The Executor owns no job,
// so it never frees memory.
struct Job {
  JobKind kind = JobKind::kRead;
  AdmissionControl::QueueSlot queue_slot;
  std::vector<Op> ops;
  std::vector<Step> steps;
  std::optional<WriteId> id;
  std::optional<uint64_t> duplicate_of;  // The version of the write that this is a repeat of.
  // For the log: its WriteRequest, in memory that its owner keeps.
  std::span<const std::byte> record;
  uint32_t record_checksum = 0;
  uint64_t replayed_version = 0;  // Its version, if it comes from the log.
  bool fills_draft =
      false;  // Whether it fills a table that is not listed yet, and so has no version.
  Memory inputs, outputs;
  bool rows_on_device = false;
  // If set, this read pins its version: no write applies from its start to the Executor's `unpin`.
  std::shared_ptr<Table> searched;
  size_t input_bytes = 0;     // That kernels read. What they report comes after.
  uint32_t* fault = nullptr;  // In `inputs`. A kernel sets it on finding bad data.
  size_t work = 0;            // Roughly, the bytes that running it moves.
  Clock::time_point deadline = Clock::time_point::max();

  // The Executor's, until `done`.
  Clock::time_point submitted;
  int event_fd = -1;  // Rung when it is done.
  uint64_t version = 0;
  bool pinned = false;
  std::exception_ptr error;
  std::atomic<bool> withdrawn{false}, done{false};

  // The kind of its ops, unless they are of several.
  std::optional<OpKind> op_kind() const {
    const auto like_first = [&](const Op& op) { return op.kind == ops[0].kind; };
    if (ops.empty() || !std::ranges::all_of(ops, like_first)) return std::nullopt;
    return ops[0].kind;
  }
  bool failed() const { return error || (fault && *fault); }
  bool stale() const {
    if (searched && searched->retired) return true;
    return std::ranges::any_of(ops, [](const Op& op) { return op.table->retired.load(); });
  }
  bool frozen() const {
    return std::ranges::any_of(steps, [](const Step& step) { return step.table->frozen.load(); });
  }
};

}  // namespace hotrows
