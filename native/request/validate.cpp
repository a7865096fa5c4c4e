#include "request/validate.h"

#include <algorithm>

#include "base/format.h"
#include "request/string_keys.h"
#include "request/validate_op.h"

namespace hotrows {
namespace {

// Runs a check, and adds the table's name and the op's index to any error that it throws.
template <class Check>
void with_op_context(size_t index, size_t ops, const Table& table, Check&& run) {
  try {
    run();
  } catch (Error& error) {
    error.prefix(
        concat(ops > 1 ? concat("op ", index, ", ") : "", "table ", quote(table.name()), ": "));
    error.fields.table = table.name();
    error.fields.op = index;
    throw;
  }
}

// `InputCopies` holds the addresses in the job's staging memory to which an op's arrays are copied.
struct InputCopies {
  int64_t* ids = nullptr;
  int64_t* hashes = nullptr;
  uint32_t* offsets = nullptr;
  float* weights = nullptr;
  std::byte* values = nullptr;
};

// Returns whether kernels can read a staged request's ids without a copy. The ids of a pool are
// always copied, so that they are in the block of inputs that a GPU fetches in one transfer.
bool usable_in_place(const OpRequest& request, const Table& table) {
  const Tensor& ids = *request.ids;
  return request.kind == OpKind::kLookup && !table.id_mapping().is_one_of_several() &&
         !ids.data.empty() && ids.ints.empty() && size_of(ids.dtype) == sizeof(int64_t) &&
         reinterpret_cast<uintptr_t>(ids.data.data()) % alignof(int64_t) == 0;
}

// Returns whether a GPU should fetch a staged write's values from the request. For fewer bytes, a
// transfer of their own costs more than a copy into the job's block of inputs.
bool fetched_in_place(const Op& op, const StagingPool& staging) {
  constexpr size_t kMinBytes = size_t{64} << 10;
  return !op.reads() && op.bytes() >= kMinBytes && staging.pinned();
}

InputCopies allocate_inputs(BumpAllocator& block, const OpRequest& request, const Op& op) {
  InputCopies inputs;
  if (!op.keys) inputs.ids = block.take<int64_t>(op.selection.count);
  if (op.table->settings().string_keys) inputs.hashes = block.take<int64_t>(op.selection.count);
  if (request.lengths || request.offsets)
    inputs.offsets = block.take<uint32_t>(op.selection.bags + 1);
  if (request.weights && !op.weights_on_device)
    inputs.weights = block.take<float>(op.selection.count);
  if (request.values && !op.values_on_device && !op.values_staged)
    inputs.values = block.take<std::byte>(op.bytes());
  return inputs;
}

// Allocates and clears the counters and flags that kernels write, after the job's inputs.
void allocate_reports(BumpAllocator& block, Job& job) {
  for (Op& op : job.ops) {
    if (!(op.reads() ? op.indirect() || op.reports_found() : op.table->keyed())) continue;
    const size_t count = (op.selection.count + IdCounters::kIds - 1) / IdCounters::kIds;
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
  strings.texts.add_all(request.ids->strings);
  for (uint32_t i = 0; i < op.selection.count; ++i)
    strings.hashes[i] = hash_of_key(strings.texts[i], i);
  // A write's strings get their keys when the Executor prepares the write. A read looks them up
  // here, on the caller's thread, and the Executor rarely has to repeat the lookup.
  if (op.reads()) find_string_keys(op);
}

// Copies a host tensor to `copy` and returns that, or returns the address of a device tensor.
const void* copy_unless_on_device(const Tensor& tensor, void* copy) {
  if (tensor.on_device) return tensor.data.data();
  if (!tensor.data.empty()) memcpy(copy, tensor.data.data(), tensor.data.size());
  return copy;
}

// Returns whether to copy the ids with non-temporal stores. That suits a large job whose rows stay
// on the device, because only kernels will read its ids.
bool streams_ids(const Job& job) {
  constexpr size_t kMinStreamedBytes = size_t{64} << 10;
  return job.rows_on_device && job.input_bytes >= kMinStreamedBytes;
}

void copy_inputs(const OpRequest& request, const InputCopies& inputs, const Job& job, Op& op) {
  Selection& selection = op.selection;
  if (inputs.offsets) {
    copy_offsets(request, selection, inputs.offsets);
    selection.offsets = inputs.offsets;
  }
  bool in_range = false;
  if (inputs.ids && streams_ids(job) && !op.table->keyed() && size_of(request.ids->dtype) == 8) {
    in_range = stream_ids(*request.ids, inputs.ids, op.table->shape().slots);
    op.keys = inputs.ids;
  } else if (inputs.ids) {
    copy_integers(*request.ids, inputs.ids);
    if (inputs.hashes) copy_strings(request, inputs, op);
    op.keys = inputs.ids;
  }
  if (!op.ids_on_device && !in_range) check_ids(op, op.keys);
  if (op.needs_every_id() && (op.ids_on_device || op.table->keyed())) selection.fault = job.fault;
  if (op.kind == OpKind::kLookup) op.overflow = job.fault;
  selection.slots = op.keys;
  if (request.weights) {
    selection.weights =
        static_cast<const float*>(copy_unless_on_device(*request.weights, inputs.weights));
    if (inputs.weights && op.kind == OpKind::kUpdate) check_weights(op, inputs.weights);
  }
  if (op.values_staged) {
    op.values = request.values->data.data();
  } else if (request.values) {
    op.values = copy_unless_on_device(*request.values, inputs.values);
    if (inputs.values) check_values(op, inputs.values);
  }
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

// Checks the job against the size limits, and returns the bytes to charge to its queue slot.
size_t check_size(const Request& request, size_t limit, Job& job) {
  BumpAllocator block;
  block.take<uint32_t>(1);
  uint64_t ids = 0, sent = 0, returned = 0;
  for (size_t i = 0; i < job.ops.size(); ++i) {
    const Op& op = job.ops[i];
    allocate_inputs(block, request.ops[i], op);
    const size_t count = op.selection.count;
    ids += count;
    job.work += op.work();
    // Arrays that stay on the device do not count towards the limit on message size.
    if (!op.ids_on_device) sent += count * sizeof(int64_t);
    for (std::string_view string : request.ops[i].ids->strings) sent += string.size();
    for (const auto* tensor : {&request.ops[i].values, &request.ops[i].weights,
                               &request.ops[i].lengths, &request.ops[i].offsets}) {
      if (*tensor && !(*tensor)->on_device) sent += (*tensor)->data.size();
    }
    if (!request.writes && !op.ids_on_device && !request.rows_on_device)
      returned += op.reply_bytes();
  }
  if (sent > limit) reject_size("request", sent, limit);
  if (returned > limit) reject_size("reply", returned, limit);
  if (ids > kMaxIds) throw InvalidRequest(concat(ids, " ids are over the limit of ", kMaxIds));
  job.input_bytes = block.used();
  // A staged message is pinned whole, including any padding and unknown fields.
  return std::max(sent, request.staged ? request.message.size() : 0) + returned;
}

[[noreturn]] void reject_key(const Op& op, uint32_t position, uint32_t owner) {
  const Shard shard = op.table->settings().shard;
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

template <class T>
std::vector<T> download(Backend& backend, const void* device, size_t count) {
  std::vector<T> copy(count);
  backend.copy(copy.data(), device, count * sizeof(T), Placement::kDevice);
  return copy;
}

std::string describe_key(const Op& op, uint32_t position, Backend& backend) {
  if (op.strings) return quote(op.strings->texts[position]);
  const int64_t* at = op.keys + position;
  const int64_t key =
      op.table->id_mapping().id_at(op.ids_on_device ? download<int64_t>(backend, at, 1)[0] : *at);
  return format_key(key, op.unsigned_ids);
}

void check_device_inputs(const Op& op, Backend& backend) {
  const Selection& selection = op.selection;
  if (op.ids_on_device) check_ids(op, download<int64_t>(backend, op.keys, selection.count).data());
  if (op.weights_on_device && op.kind == OpKind::kUpdate) {
    check_weights(op, download<float>(backend, selection.weights, selection.count).data());
  }
  if (op.values_on_device || op.values_staged)
    check_values(op, download<std::byte>(backend, op.values, op.bytes()).data());
}

void check_keys_were_found(const Op& op, Backend& backend) {
  const IdCounters counters = op.total_counters();
  if (!counters.absent || !op.table->keyed() || !op.needs_every_id()) return;
  throw KeyNotFound(
      concat("key ", describe_key(op, counters.first_absent, backend), " at position ",
             counters.first_absent, " is absent",
             counters.absent > 1 ? concat(" (as are ", counters.absent - 1, " more)") : ""),
      {.advice = "put it first, or use missing='init' or missing='skip'",
       .position = counters.first_absent,
       .count = counters.absent});
}

void check_rows_fit_dtype(const Op& op, Backend& backend) {
  if (op.kind != OpKind::kLookup || op.dtype == DType::kFloat32) return;
  const auto rows = download<std::byte>(backend, op.rows, op.bytes());
  const size_t at = first_infinite(rows.data(), op.dtype, op.elements());
  if (at == op.elements()) return;
  const uint32_t dim = op.table->shape().dim, position = at / dim;
  throw InvalidRequest(
      concat("key ", describe_key(op, position, backend), " at position ", position,
             " has a value, in column ", at % dim, ", that is out of range for ", name_of(op.dtype),
             ", which ends at ", largest(op.dtype)),
      {.reason = "VALUE_OUT_OF_RANGE", .advice = "read it as float32", .position = position});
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
  const size_t ops = request.ops.size();
  const auto& tables = context.tables;
  auto job = std::make_unique<Job>();
  job->kind = request.writes ? JobKind::kWrite : JobKind::kRead;
  job->rows_on_device = request.rows_on_device;
  job->ops.reserve(ops);  // Steps point into this vector, so it must never reallocate.
  for (size_t i = 0; i < ops; ++i) check_stamp(*tables[i], request.ops[i].stamp);
  for (size_t i = 0; i < ops; ++i) {
    with_op_context(i, ops, *tables[i], [&] {
      Op& op = job->ops.emplace_back(validate_shapes(request.ops[i], tables[i]));
      if (op.ids_on_device || (request.staged && usable_in_place(request.ops[i], *op.table))) {
        op.keys = reinterpret_cast<const int64_t*>(request.ops[i].ids->data.data());
      }
      op.values_staged = request.staged && fetched_in_place(op, context.staging);
      if (request.writes) add_to_step(op, request.ops[i].lr, job->steps);
    });
  }

  const size_t bytes = check_size(request, context.max_message_bytes, *job);
  if (context.admission) job->queue_slot = context.admission->acquire(request.client, bytes);
  BumpAllocator reports;
  allocate_reports(reports, *job);
  job->inputs = context.staging.take(job->input_bytes + reports.used());
  BumpAllocator block(job->inputs.get());
  job->fault = block.take<uint32_t>(1);
  *job->fault = 0;
  for (size_t i = 0; i < ops; ++i) {
    Op& op = job->ops[i];
    const InputCopies inputs = allocate_inputs(block, request.ops[i], op);
    with_op_context(i, ops, *op.table, [&] {
      copy_inputs(request.ops[i], inputs, *job, op);
      if (request.unsplit || !op.table->settings().shard.is_one_of_several()) return;
      op.table->keyed() ? check_key_ownership(op) : convert_ids_to_slots(op, inputs.ids);
    });
  }
  allocate_reports(block, *job);
  return job;
}

void explain_fault(const Job& job, Backend& backend) {
  for (const auto check_op : {check_device_inputs, check_keys_were_found, check_rows_fit_dtype}) {
    for (size_t i = 0; i < job.ops.size(); ++i) {
      with_op_context(i, job.ops.size(), *job.ops[i].table, [&] { check_op(job.ops[i], backend); });
    }
  }
  throw InvalidRequest("an array on the GPU held a bad id or value, and changed during the call");
}

}  // namespace hotrows
