// This file defines a job: a validated request whose inputs are in memory that the device can read.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "base/string_list.h"
#include "device/locate.h"
#include "device/long_bags.h"
#include "device/staging_pool.h"
#include "request/admission.h"
#include "request/request.h"
#include "request/write_id.h"
#include "table/table.h"

namespace hotrows {

// A job is small if its work is at most kSmallWork bytes. Small jobs run in batches, and have
// priority on the device.
inline constexpr size_t kSmallWork = size_t{8} << 20;
inline constexpr size_t kMaxBatchJobs = 256;

// An `Op` is one validated lookup, pool, put, update or delete on one table.
struct Op {
  // `Strings` holds the ids of an op on a table with string keys. request/string_keys.h translates
  // the strings to the integer keys that the index stores.
  struct Strings {
    StringList texts;
    std::optional<std::string> padding;
    int64_t *hashes, *keys;            // Both arrays are inside the job's `inputs`.
    KeyDictionary::Revision revision;  // The dictionary's revision when the keys were looked up.
  };

  // A `Column` says which of a Features op's tables this is, and how many of that op's ids belong
  // to earlier tables. Any other op is its own only column.
  struct Column {
    uint32_t index = 0, count = 1, first_id = 0;
  };

  OpKind kind;
  std::shared_ptr<Table> table;
  Column column;
  const int64_t* keys = nullptr;
  std::optional<Strings> strings;
  // `selection.slots` starts as the keys. For a keyed table, the backend replaces them with slots.
  Selection selection;
  Segments segments;  // This is empty unless the op is a pool with a long bag.
  // The next fields describe the op's values, which have one row for each bag. They are the rows of
  // a put or the gradients of an update (`values`), or the result of a read (`rows`). All the
  // columns of a Features op point to one array, so use `first_element` and `stride` to address it.
  DType dtype = DType::kFloat32;
  const void* values = nullptr;
  void* rows = nullptr;
  // This has a flag for each id, or is null if the op does not report which ids were found.
  uint8_t* found = nullptr;
  std::vector<int64_t> shape;
  // Kernels count absent ids, new keys and cache hits here, in pinned memory. The span is empty if
  // the op has nothing to count.
  std::span<IdCounters> block_counters;
  IdCounters counters;  // This is the sum of the kernels' counts so far.
  // A kernel sets this flag if a value is too large for `dtype`, and returns an infinity instead.
  uint32_t* overflow = nullptr;
  Missing missing = Missing::kInit;
  bool unsigned_ids = false;
  // This is set if the op's result has `found` flags. All the columns of a Features op agree on it.
  bool reports_found = false;
  // Arrays that the caller keeps on the device are validated by kernels, and not by the host.
  bool ids_on_device = false, values_on_device = false, weights_on_device = false;
  // The host cannot see offsets on the device, so a kernel tells it whether a bag may be long.
  bool offsets_on_device = false, may_have_long_bag = false;
  bool rows_on_device = false;  // This is set if a read's result stays in the device's memory.
  // This is set if `values` still points into a staged request, where it may be unaligned. The GPU
  // copies such values itself and then validates them, so the host never reads them.
  bool values_staged = false;

  // Returns the number for each id that determines its initial row, its stochastic rounding and its
  // shard. This is the key itself, or the hash of a string key.
  const int64_t* seeds() const { return strings ? strings->hashes : keys; }
  bool is_padding_at(uint32_t position) const {
    return strings ? strings->padding == strings->texts[position]
                   : selection.is_padding(keys[position]);
  }
  bool reads() const { return kind == OpKind::kLookup || kind == OpKind::kPool; }
  bool adds_keys() const {
    return table->keyed() && missing == Missing::kInit && !reads() && kind != OpKind::kDelete;
  }
  // Returns whether the job fails if one of the op's ids is absent from the table.
  bool needs_every_id() const {
    return table->keyed() ? missing == Missing::kError : missing != Missing::kSkip;
  }
  bool may_lack_ids() const { return selection.may_skip || !needs_every_id(); }
  // Returns whether a read has to locate each row first. Only in a dense table on the device does
  // the id alone give the row's address, and a lookup's kernel does not look for padding.
  bool indirect() const {
    return table->keyed() || table->on_host() || (kind == OpKind::kLookup && selection.has_padding);
  }

  // These return where the op's first row is among `values` or `rows`, and how far apart its rows
  // are. Both count elements.
  size_t first_element() const { return size_t{column.index} * table->shape().dim; }
  size_t stride() const { return size_t{column.count} * table->shape().dim; }
  size_t elements() const {
    return kind == OpKind::kDelete ? 0 : size_t{selection.bags} * table->shape().dim;
  }
  size_t bytes() const { return elements() * size_of(dtype); }
  // Returns the size of a read's result: its rows, and its `found` flags if it reports them.
  size_t reply_bytes() const { return bytes() + size_t{reports_found} * selection.count; }
  // Estimates how many bytes the op moves when it runs.
  size_t work() const { return selection.count * work_per_id() + bytes(); }
  size_t work_per_id() const { return table->work_per_id(reads() && missing == Missing::kInit); }
  // A read can be divided between any two of its units. These are its segments if it has any, and
  // otherwise its bags. In a lookup, each id is a bag.
  uint32_t units() const { return segments.count ? segments.count : selection.bags; }
  // Returns the position of a unit's first id. The offsets must not be on the device.
  uint32_t first_id_of(uint32_t unit) const {
    return segments.count ? segments.offsets[unit] : selection.begin(unit);
  }
  // Returns the largest magnitude that `values` may contain.
  float value_limit() const {
    const DType held = kind == OpKind::kPut ? table->shape().dtype : dtype;
    return held == DType::kInt8 ? kLargestInt8Value : largest(held);
  }

  // Moves what kernels have counted for this many ids to `counters`, and also returns it.
  IdCounters collect_counters(uint32_t ids) {
    const size_t blocks = std::min(IdCounters::blocks_for(ids), block_counters.size());
    IdCounters sum;
    for (IdCounters& each : block_counters.first(blocks)) sum.add(std::exchange(each, {}));
    counters.add(sum);
    return sum;
  }
  // Returns whether the reply to a finished read must include the `found` flags.
  bool has_absent_ids() const { return found && (selection.has_padding || counters.absent); }
  RowLocator locator() const {
    const bool zeros = table->settings().init.kind == InitKind::kZeros;
    const uintptr_t initial = zeros ? reinterpret_cast<uintptr_t>(table->zero_row()) : kInitialRow;
    return {table->rows(), table->index(), table->cache(),
            table->keyed() && missing == Missing::kInit ? initial : kSkipped, table->on_host()};
  }
};

// An `OpGroup` holds the Ops that one op of the request became: one for each table of a Features
// op, and otherwise just one. They share one array of rows or gradients, and one of `found` flags.
struct OpGroup {
  size_t index;  // The op's index in the request.
  std::span<Op> ops;

  const Op& first() const { return ops.front(); }
  size_t ids() const { return size_t{ops.back().column.first_id} + ops.back().selection.count; }
  size_t elements() const { return first().elements() * first().column.count; }
  size_t bytes() const { return elements() * size_of(first().dtype); }
  bool has_absent_ids() const { return std::ranges::any_of(ops, &Op::has_absent_ids); }
  // Returns the Op whose row holds an element of the group's array.
  const Op& op_of_element(size_t element) const {
    return ops[element / first().table->shape().dim % ops.size()];
  }
};

// A `Step` groups all the ops of one write that go to the same table. They apply together, so
// several updates count as one optimizer step.
struct Step {
  Table* table;
  OpKind kind;
  std::optional<double> lr;
  std::vector<const Op*> parts;
  uint32_t count = 0;  // The total number of ids in `parts`.
  // A kernel writes the table's new size here, in pinned memory, if the step adds or deletes keys.
  uint32_t* size_after = nullptr;
  // A kernel sets this flag, in pinned memory, if an update had to clamp a value to a finite range.
  uint32_t* saturated = nullptr;
  // The Executor sets these: the step's position in its batch, the number of its keys that were
  // absent when the batch was prepared, and the optimizer's parameters for this step.
  size_t index = 0;
  uint32_t new_keys = 0;
  StepRule rule{};

  bool resizes() const { return new_keys || kind == OpKind::kDelete; }
  // Returns whether the step must be the only one on its table in a batch. All steps of a batch are
  // prepared against the tables as they were before the batch. That would give wrong results beside
  // a step that deletes keys, depends on which keys exist, or has string keys.
  bool exclusive() const {
    const auto adds = [](const Op* op) { return op->adds_keys(); };
    return table->keyed() && (table->settings().string_keys || !std::ranges::all_of(parts, adds));
  }
};

// `JobKind` says which queue a job waits in and how the Executor runs it.
enum class JobKind : uint8_t {
  kRead,
  kWrite,
  // A barrier waits for the running writes, and keeps all others in the queue until it is ended.
  kWriteBarrier,
  // This job only waits until no write to its `frozen_tables` is running.
  kWaitForFrozen,
};

// `JobTimes` records where a job's time went. `started` stays unset if the job never ran.
struct JobTimes {
  Clock::time_point submitted, started, finished;
  Clock::duration logging{};  // This is the part of the run that a write spent on the log.
};

// `ReadProgress` says where a read's next slice begins, and how many slices have started.
struct ReadProgress {
  size_t op = 0;
  uint32_t unit = 0, slices = 0;
};

// A `Job` is a validated request, together with its memory and its outcome. The submitter owns the
// job and must keep it alive until it is done. The Executor owns no jobs, so it never spends time
// freeing their memory.
struct Job {
  JobKind kind = JobKind::kRead;
  uint64_t client = 0;
  AdmissionControl::QueueSlot queue_slot;
  std::vector<Op> ops;
  std::vector<OpGroup> groups;
  std::vector<Step> steps;
  std::optional<WriteId> id;
  // If the write has already applied, this is the version at which it did.
  std::optional<uint64_t> duplicate_of;
  // This is the serialised WriteRequest to append to the log. The job's owner keeps it alive.
  std::span<const std::byte> record;
  uint32_t record_checksum = 0;
  // This is the write's original version if it is being replayed from the log, and otherwise 0.
  uint64_t replayed_version = 0;
  // A write that fills a draft table, which is not yet in the catalog, gets no version.
  bool fills_draft = false;
  Memory inputs, outputs;
  // This holds the ops' segments, and the offsets of the bags whose lengths are on the device.
  std::vector<Memory> bag_memory;
  // This is set for the read that starts a search of this table. No write to the table applies from
  // the start of such a read until `Executor::end_search`.
  std::shared_ptr<Table> searched;
  std::vector<const Table*> frozen_tables;  // The submitter keeps these alive.
  // This is the size of the part of `inputs` that kernels read. The counters that they write follow
  // it.
  size_t input_bytes = 0;
  // A kernel sets this flag, which is inside `inputs`, when it finds invalid data.
  uint32_t* fault = nullptr;
  size_t work = 0;      // This estimates how many bytes the job moves when it runs.
  bool sliced = false;  // This is set for a read that is too long to run in one go.
  Clock::time_point deadline = Clock::time_point::max();

  // The remaining fields belong to the Executor until it sets `done`.
  JobTimes times;
  int event_fd = -1;  // The Executor signals this eventfd when the job is done.
  uint64_t version = 0;
  ReadProgress progress;
  bool holds_searched = false;
  bool runs_alone = false;  // This is set for a write that is being tried again.
  std::exception_ptr error;
  // Once a job is withdrawn, a backend may leave its reading or its preparation unfinished.
  std::atomic<bool> withdrawn{false}, done{false};

  // Returns the kind of the job's ops, or nothing if it has none or they differ.
  std::optional<OpKind> op_kind() const {
    const auto like_first = [&](const Op& op) { return op.kind == ops[0].kind; };
    if (ops.empty() || !std::ranges::all_of(ops, like_first)) return std::nullopt;
    return ops[0].kind;
  }
  bool failed() const { return error || (fault && *fault); }
  bool large() const { return work > kSmallWork; }
  bool started() const { return times.started != Clock::time_point(); }
  bool abandoned(Clock::time_point now) const { return withdrawn || deadline <= now; }
  bool stale() const {
    if (searched && searched->retired) return true;
    return std::ranges::any_of(ops, [](const Op& op) { return op.table->retired.load(); });
  }
};

// A `ReadPart` is the units [first, last) of a read op, which run in one slice of its job.
struct ReadPart {
  Job* job;
  Op* op;
  uint32_t first, last;
  uint32_t first_id, last_id;

  static ReadPart of(Job& job, Op& op, uint32_t first, uint32_t last) {
    // The ends of a whole op are known even if its offsets are on the device.
    const uint32_t last_id = last == op.units() ? op.selection.count : op.first_id_of(last);
    return {&job, &op, first, last, first ? op.first_id_of(first) : 0, last_id};
  }
  uint32_t ids() const { return last_id - first_id; }
  size_t result_bytes() const {
    return size_t{last - first} * op->table->shape().dim * size_of(op->dtype);
  }
  size_t work() const { return ids() * op->work_per_id() + result_bytes(); }

  // The last two methods are for an op that has segments. This one returns the range of the bags
  // that have a segment in the part.
  std::pair<uint32_t, uint32_t> bags() const {
    const std::span starts(op->segments.of_bags, op->selection.bags);
    return {std::ranges::upper_bound(starts, first) - starts.begin() - 1,
            std::ranges::lower_bound(starts, last) - starts.begin()};
  }
  SegmentCombiner combiner(const float* rows, const uint32_t* counts) const {
    Segments segments = op->segments;
    segments.of_bags += bags().first;
    return {
        segments,          first, last, rows, counts, op->table->shape().dim, job->progress.slices,
        op->selection.mode};
  }
};

}  // namespace hotrows
