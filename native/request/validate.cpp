#include "request/validate.h"

#include <algorithm>
#include <bit>

#include "base/format.h"
#include "request/op_groups.h"
#include "request/read_slices.h"
#include "request/string_keys.h"
#include "request/validate_values.h"

namespace hotrows {
namespace {

// `InputCopies` holds the addresses in the job's staging memory to which an op's arrays are copied.
struct InputCopies {
  int64_t* ids = nullptr;
  int64_t* hashes = nullptr;
  uint32_t* offsets = nullptr;
  float* weights = nullptr;
};

// Returns whether kernels can read a staged request's ids without a copy. The ids of a small
// pool are copied, so that they are in the block of inputs that a GPU fetches in one transfer.
bool usable_in_place(const Tensor& ids, const Op& op) {
  constexpr size_t kMinPooledIds = 1 << 17;
  const bool large_pool = op.kind == OpKind::kPool && op.selection.count >= kMinPooledIds;
  return (op.kind == OpKind::kLookup || large_pool) &&
         !op.table->id_mapping().is_one_of_several() && !ids.data.empty() && ids.ints.empty() &&
         size_of(ids.dtype) == sizeof(int64_t) &&
         reinterpret_cast<uintptr_t>(ids.data.data()) % alignof(int64_t) == 0;
}

// Returns whether a GPU should fetch a staged write's values from the request. For fewer bytes, a
// transfer of their own costs more than a copy into the job's block of inputs. Values that were
// sent as a list of floats are not in the staged message.
bool fetched_in_place(const Tensor& values, const StagingPool& staging) {
  constexpr size_t kMinBytes = size_t{64} << 10;
  return values.floats.empty() && values.data.size() >= kMinBytes && staging.pinned();
}

InputCopies allocate_inputs(BumpAllocator& block, const OpRequest& request, const Op& op) {
  InputCopies inputs;
  if (!op.keys) inputs.ids = block.take<int64_t>(op.selection.count);
  if (op.table->settings().string_keys) inputs.hashes = block.take<int64_t>(op.selection.count);
  if (request.offsets || (request.lengths && !request.lengths->on_device))
    inputs.offsets = block.take<uint32_t>(op.selection.bags + 1);
  if (request.weights && !op.weights_on_device)
    inputs.weights = block.take<float>(op.selection.count);
  return inputs;
}

// Returns the address to which a write's values are copied, or null if they are used in place.
std::byte* allocate_values(BumpAllocator& block, const OpRequest& request, const OpGroup& group) {
  const Op& op = group.first();
  const bool copied = request.values && !op.values_on_device && !op.values_staged;
  return copied ? block.take<std::byte>(group.bytes()) : nullptr;
}

// Allocates and clears the counters and flags that kernels write, after the job's inputs.
void allocate_reports(BumpAllocator& block, Job& job) {
  for (Op& op : job.ops) {
    if (!(op.reads() ? op.indirect() || op.reports_found : op.table->keyed())) continue;
    const size_t count = IdCounters::blocks_for(op.selection.count);
    if (IdCounters* block_counters = block.take<IdCounters>(count)) {
      op.block_counters = {block_counters, count};
      std::ranges::fill(op.block_counters, IdCounters{});
    }
  }
  for (Step& step : job.steps) {
    if (step.table->keyed()) step.size_after = block.take<uint32_t>(1);
    if (step.kind != OpKind::kUpdate) continue;
    if ((step.saturated = block.take<uint32_t>(1))) *step.saturated = 0;
  }
}

void copy_strings(const OpRequest& request, const InputCopies& inputs, Op& op) {
  Op::Strings& strings = op.strings.emplace(
      Op::Strings{{}, request.padding_key, inputs.hashes, inputs.ids, /*revision=*/{}});
  const uint32_t first = op.column.first_id;
  strings.texts.add_all(std::span(request.ids->strings).subspan(first, op.selection.count));
  for (uint32_t i = 0; i < op.selection.count; ++i)
    strings.hashes[i] = hash_of_key(strings.texts[i], first + i);
  // A write's strings get their keys when the Executor prepares the write. A read looks them up
  // here, on the caller's thread, and the Executor rarely has to repeat the lookup.
  if (op.reads()) find_string_keys(op);
}

// Returns the part of a request's ids or weights that belongs to one of its Ops.
Tensor part_of(const Tensor& whole, const Op& op) {
  Tensor part;
  part.dtype = whole.dtype;
  part.on_device = whole.on_device;
  const size_t width = whole.data.empty() ? 0 : size_of(whole.dtype);  // Strings have no data.
  part.data = whole.data.subspan(op.column.first_id * width, op.selection.count * width);
  return part;
}

// Copies a host tensor to `copy` and returns that, or returns the address of a device tensor.
const void* copy_unless_on_device(const Tensor& tensor, void* copy) {
  if (tensor.on_device) return tensor.data.data();
  if (!tensor.data.empty()) memcpy(copy, tensor.data.data(), tensor.data.size());
  return copy;
}

// Returns whether to copy the ids with non-temporal stores. That suits a large job whose rows stay
// on the device, because only kernels will read its ids.
bool streams_ids(const Job& job, const Op& op) {
  constexpr size_t kMinStreamedBytes = size_t{64} << 10;
  return op.rows_on_device && job.input_bytes >= kMinStreamedBytes;
}

void copy_inputs(const OpRequest& request, const InputCopies& inputs, const Job& job, Op& op) {
  Selection& selection = op.selection;
  if (inputs.offsets) {
    copy_offsets(request, op, inputs.offsets);
    selection.offsets = inputs.offsets;
  }
  const Tensor ids = part_of(*request.ids, op);
  bool in_range = false;
  if (inputs.ids && streams_ids(job, op) && !op.table->keyed() && size_of(ids.dtype) == 8) {
    in_range = stream_ids(ids, inputs.ids, op.table->shape().slots);
    op.keys = inputs.ids;
  } else if (inputs.ids) {
    copy_integers(ids, inputs.ids);
    if (inputs.hashes) copy_strings(request, inputs, op);
    op.keys = inputs.ids;
  }
  if (!op.ids_on_device && !in_range) check_ids(op, op.keys);
  if (op.needs_every_id() && (op.ids_on_device || op.table->keyed())) selection.fault = job.fault;
  if (op.reads()) op.overflow = job.fault;
  selection.slots = op.keys;
  if (request.weights) {
    selection.weights = static_cast<const float*>(
        copy_unless_on_device(part_of(*request.weights, op), inputs.weights));
    if (inputs.weights && op.kind == OpKind::kUpdate) check_weights(op, inputs.weights);
  }
}

// Points a write's Ops to their values, which it first copies and checks unless `copy` is null.
void copy_values(const Tensor& values, std::byte* copy, const OpGroup& group,
                 const OpContext& where) {
  const void* address = copy ? copy_unless_on_device(values, copy) : values.data.data();
  for (Op& op : group.ops) op.values = address;
  if (copy) check_values(group, where, copy);
}

void add_to_step(const Op& op, std::optional<double> lr, std::vector<Step>& steps) {
  auto step = std::ranges::find(steps, op.table.get(), &Step::table);
  if (step == steps.end()) step = steps.insert(step, Step{op.table.get(), op.kind, lr, {}});
  if (step->kind != op.kind) {
    throw InvalidRequest(concat("a write's ops on one table must be of one kind; send the ",
                                kOpNames[static_cast<int>(step->kind)], " and the ",
                                kOpNames[static_cast<int>(op.kind)], " as two writes"));
  }
  const double default_lr = op.table->settings().optimizer.lr;
  if (step->lr.value_or(default_lr) != lr.value_or(default_lr)) {
    throw InvalidRequest(
        concat("a write's updates of one table are one step, so they need one lr, not ",
               step->lr.value_or(default_lr), " and ", lr.value_or(default_lr)));
  }
  step->parts.push_back(&op);
  step->count += op.selection.count;
}

void check_work(const Job& job) {
  uint64_t values = 0;
  for (const Op& op : job.ops) {
    if (op.kind != OpKind::kDelete) values += uint64_t{op.selection.count} * op.table->shape().dim;
  }
  const bool writes = job.kind == JobKind::kWrite;
  const uint64_t limit = writes ? kMaxValuesWritten : kMaxValuesRead;
  if (values <= limit) return;
  throw InvalidRequest(concat("the request's work is ", values,
                              " values (its ids times their dim), which is over the limit of 2^",
                              std::countr_zero(limit), " for one ", writes ? "write" : "read"),
                       {.advice = "send fewer ids at a time"});
}

// Checks the job against the size limits, and returns the bytes to charge to its queue slot.
size_t check_size(const Request& request, size_t limit, Job& job) {
  BumpAllocator block;
  block.take<uint32_t>(1);
  uint64_t ids = 0, sent = 0, returned = 0;
  for (const OpGroup& group : job.groups) {
    const OpRequest& given = request.ops[group.index];
    for (const Op& op : group.ops) {
      allocate_inputs(block, given, op);
      const size_t count = op.selection.count;
      ids += count;
      job.work += op.work();
      // Arrays that stay on the device do not count towards the limit on message size.
      if (!op.ids_on_device) sent += count * sizeof(int64_t);
      if (!request.writes && !op.rows_on_device) returned += op.reply_bytes();
    }
    allocate_values(block, given, group);
    for (std::string_view string : given.ids->strings) sent += string.size();
    for (const auto* tensor : {&given.values, &given.weights, &given.lengths, &given.offsets}) {
      if (*tensor && !(*tensor)->on_device) sent += (*tensor)->data.size();
    }
  }
  if (sent > limit) reject_size("request", sent, limit);
  if (returned > limit) reject_size("reply", returned, limit);
  if (ids > kMaxIds) throw InvalidRequest(concat(ids, " ids are over the limit of ", kMaxIds));
  if (limit != SIZE_MAX) check_work(job);  // A write in the log is replayed whatever its size.
  job.input_bytes = block.used();
  // A staged message is pinned whole, including any padding and unknown fields.
  return std::max(sent, request.staged ? request.message.size() : 0) + returned;
}

[[noreturn]] void reject_key(const Op& op, uint32_t position, uint32_t owner) {
  const Shard shard = op.table->settings().shard;
  position += op.column.first_id;
  throw Misrouted(
      concat("the key at position ", position, " belongs to shard ", owner, ", and this is shard ",
             shard.index, " of ", shard.count),
      {.advice = "give hotrows.connect the addresses of all the shards", .position = position});
}

// Throws Misrouted if a key of a keyed table belongs to another shard.
void check_key_ownership(const Op& op) {
  const Shard shard = op.table->settings().shard;
  for (uint32_t i = 0; i < op.selection.count; ++i) {
    const uint32_t owner = shard.owner_of_key(op.seeds()[i]);
    if (owner != shard.index && !op.is_padding_at(i)) reject_key(op, i, owner);
  }
}

// Replaces the ids of a sharded dense table, and the padding id, with this shard's slots. Throws
// Misrouted if an id belongs to another shard. `check_ids` must have run first.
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

void check_stamps(const Request& request, std::span<const std::shared_ptr<Table>> tables) {
  for (const OpRequest& op : request.ops) {
    const auto stamps =
        op.features ? std::span<const uint64_t>(op.features->stamps) : std::span(&op.stamp, 1);
    if (!stamps.empty() && stamps.size() != op.tables().size())
      throw InvalidRequest("a Features op needs one stamp for each table, or none");
    for (size_t i = 0; i < stamps.size(); ++i) {
      if (tables[i]) check_stamp(*tables[i], stamps[i]);
    }
    tables = tables.subspan(op.tables().size());
  }
}

// Validates the shapes of all ops, and decides which of their arrays need no copy.
void add_ops(Request& request, const ValidationContext& context, Job& job) {
  std::span<const std::shared_ptr<Table>> tables = context.tables;
  job.ops.reserve(tables.size());  // Groups and steps point into it, so it must never reallocate.
  job.groups.reserve(request.ops.size());
  for (size_t i = 0; i < request.ops.size(); ++i) {
    OpRequest& given = request.ops[i];
    const OpContext where{i, request.ops.size()};
    const size_t first = job.ops.size();
    add_op_group(given, where, tables.first(given.tables().size()), context, job);
    tables = tables.subspan(given.tables().size());
    for (Op& op : std::span(job.ops).subspan(first)) {
      if (op.ids_on_device || (request.staged && usable_in_place(*given.ids, op)))
        op.keys = reinterpret_cast<const int64_t*>(given.ids->data.data()) + op.column.first_id;
      op.rows_on_device = request.rows_on_device || op.ids_on_device;
      op.values_staged =
          request.staged && given.values && fetched_in_place(*given.values, context.staging);
      if (request.writes)
        where.check(op.table.get(), [&] { add_to_step(op, given.lr, job.steps); });
    }
  }
}

}  // namespace

void reject_op_count() {
  throw InvalidRequest(concat("the request is over the limit of ", kMaxOps, " ops; split it"));
}

void reject_size(const char* what, double bytes, size_t limit) {
  throw InvalidRequest(
      concat("the ", what, " takes ", format_bytes(bytes), ", over the limit of ",
             format_bytes(limit), " by ", format_bytes(bytes - limit),
             "; send fewer ids at a time, or raise the server's --max-message-mib. "
             "load() and to_numpy() move whole tables of any size"));
}

void check_stamp(const Table& table, uint64_t stamp) {
  if (!stamp || stamp == table.stamp) return;
  throw Conflict(concat("table ", quote(table.name()), " has another stamp than the request's"),
                 {.reason = "TABLE_REPLACED",
                  .advice = "see GetTable, and send it again",
                  .table = table.name()});
}

std::unique_ptr<Job> validate(Request request, const ValidationContext& context) {
  auto job = std::make_unique<Job>();
  job->kind = request.writes ? JobKind::kWrite : JobKind::kRead;
  job->client = request.client;
  check_stamps(request, context.tables);
  add_ops(request, context, *job);

  const size_t bytes = check_size(request, context.max_message_bytes, *job);
  if (context.admission) job->queue_slot = context.admission->acquire(request.client, bytes);
  BumpAllocator reports;
  allocate_reports(reports, *job);
  job->inputs = context.staging.take(job->input_bytes + reports.used());
  BumpAllocator block(job->inputs.get());
  job->fault = block.take<uint32_t>(1);
  *job->fault = 0;
  for (const OpGroup& group : job->groups) {
    const OpRequest& given = request.ops[group.index];
    const OpContext where{group.index, request.ops.size()};
    for (Op& op : group.ops) {
      const InputCopies inputs = allocate_inputs(block, given, op);
      where.check(op.table.get(), [&] {
        copy_inputs(given, inputs, *job, op);
        if (request.unsplit || !op.table->settings().shard.is_one_of_several()) return;
        op.table->keyed() ? check_key_ownership(op) : convert_ids_to_slots(op, inputs.ids);
      });
    }
    if (given.values)
      copy_values(*given.values, allocate_values(block, given, group), group, where);
  }
  allocate_reports(block, *job);
  if (!request.writes) plan_read(*job, context.backend, context.staging);
  return job;
}

}  // namespace hotrows
