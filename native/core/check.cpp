#include "core/check.h"

#include <algorithm>

#include "core/errors.h"
#include "core/shapes.h"
#include "core/text.h"
#include "core/values.h"

namespace hotrows {
namespace {

// Runs a check, and says in its refusal which op it is about.
template <class Check>
void for_op(size_t index, size_t ops, const Table& table, Check&& run) {
  try {
    run();
  } catch (const InvalidRequest& error) {
    throw InvalidRequest(text(ops > 1 ? text("op ", index, ", ") : "", "table ",
                              quote(table.name()), ": ", error.what()));
  }
}

// Where an op's host arrays are copied to.
struct Inputs {
  int64_t* ids = nullptr;
  uint32_t* offsets = nullptr;
  float* weights = nullptr;
  std::byte* values = nullptr;
};

Inputs carve(Carver& block, const OpRequest& request, const Op& op) {
  Inputs inputs;
  if (!op.ids_on_device) inputs.ids = block.take<int64_t>(op.selection.count);
  if (request.lengths || request.offsets)
    inputs.offsets = block.take<uint32_t>(op.selection.bags + 1);
  if (request.weights && !op.weights_on_device)
    inputs.weights = block.take<float>(op.selection.count);
  if (request.values && !op.values_on_device) inputs.values = block.take<std::byte>(op.bytes());
  return inputs;
}

// Returns the copy, or the tensor's own memory if that is on the device.
const void* place(const Tensor& tensor, void* copy) {
  if (tensor.on_device) return tensor.data.data();
  if (!tensor.data.empty()) memcpy(copy, tensor.data.data(), tensor.data.size());
  return copy;
}

void stage(const OpRequest& request, const Inputs& inputs, uint32_t* fault, Op& op) {
  Selection& selection = op.selection;
  if (inputs.offsets) {
    copy_offsets(request, selection, inputs.offsets);
    selection.offsets = inputs.offsets;
  }
  if (op.ids_on_device) {
    op.keys = reinterpret_cast<const int64_t*>(request.ids->data.data());
    if (!op.skip_missing) selection.fault = fault;
  } else {
    copy_integers(*request.ids, inputs.ids);
    check_ids(op, op.keys = inputs.ids);
  }
  selection.slots = op.keys;
  if (request.weights) {
    selection.weights = static_cast<const float*>(place(*request.weights, inputs.weights));
    if (inputs.weights && op.kind == OpKind::kUpdate) check_weights(op, inputs.weights);
  }
  if (request.values) {
    op.values = place(*request.values, inputs.values);
    if (inputs.values) check_values(op, inputs.values);
  }
}

void add_to_step(const Op& op, std::optional<double> lr, std::vector<Step>& steps) {
  auto step = std::ranges::find(steps, op.table.get(), &Step::table);
  if (step == steps.end()) step = steps.insert(step, Step{op.table.get(), op.kind, lr, {}});
  if (step->kind != op.kind) {
    throw InvalidRequest(
        "a write's ops on one table must be of one kind; send the put and the "
        "update as two writes");
  }
  const double usual = op.table->default_lr();
  if (step->lr.value_or(usual) != lr.value_or(usual)) {
    throw InvalidRequest(
        text("a write's updates of one table are one step, so they need one lr, not ",
             step->lr.value_or(usual), " and ", lr.value_or(usual)));
  }
  step->parts.push_back(&op);
  step->count += op.selection.count;
}

// Checks the job's size, and returns the host memory that it will hold.
size_t measure(const Request& request, size_t limit, Job& job) {
  Carver block;
  block.take<uint32_t>(1);
  uint64_t ids = 0, sent = 0, returned = 0;
  for (size_t i = 0; i < job.ops.size(); ++i) {
    const Op& op = job.ops[i];
    carve(block, request.ops[i], op);
    const size_t count = op.selection.count;
    ids += count;
    job.work += count * (sizeof(int64_t) + op.table->rows().row_bytes()) + op.bytes();
    // What stays on the device is no part of a message.
    if (!op.ids_on_device) sent += count * sizeof(int64_t);
    for (const auto* tensor : {&request.ops[i].values, &request.ops[i].weights,
                               &request.ops[i].lengths, &request.ops[i].offsets}) {
      if (*tensor && !(*tensor)->on_device) sent += (*tensor)->data.size();
    }
    if (!request.writes && !op.ids_on_device)
      returned += op.bytes() + op.selection.may_skip * count;
  }
  if (sent > limit) refuse_size("request", sent, limit);
  if (returned > limit) refuse_size("reply", returned, limit);
  if (ids > kMaxIds) throw InvalidRequest(text(ids, " ids are over the limit of ", kMaxIds));
  job.input_bytes = block.used();
  return sent + returned;
}

template <class T>
std::vector<T> download(Backend& backend, const void* device, size_t count) {
  std::vector<T> copy(count);
  backend.copy_to_host(copy.data(), device, count * sizeof(T));
  return copy;
}

}  // namespace

std::unique_ptr<Job> check(Request request, const CheckContext& context) {
  const size_t ops = request.ops.size();
  if (ops > kMaxOps) refuse_op_count();
  const auto tables = context.catalog.find(request);
  auto job = std::make_unique<Job>();
  job->kind = request.writes ? JobKind::kWrite : JobKind::kRead;
  job->ops.reserve(ops);  // Steps point into it.
  for (size_t i = 0; i < ops; ++i) {
    for_op(i, ops, *tables[i], [&] {
      job->ops.push_back(check_shapes(request.ops[i], tables[i]));
      if (request.writes) add_to_step(job->ops[i], request.ops[i].lr, job->steps);
    });
  }

  job->place = context.admission.enter(measure(request, context.max_message_bytes, *job));
  job->inputs = context.staging.take(job->input_bytes);
  Carver block(job->inputs.get());
  job->fault = block.take<uint32_t>(1);
  *job->fault = 0;
  for (size_t i = 0; i < ops; ++i) {
    Op& op = job->ops[i];
    const Inputs inputs = carve(block, request.ops[i], op);
    for_op(i, ops, *op.table, [&] { stage(request.ops[i], inputs, job->fault, op); });
  }
  return job;
}

void explain_fault(const Job& job, Backend& backend) {
  for (size_t i = 0; i < job.ops.size(); ++i) {
    const Op& op = job.ops[i];
    const Selection& selection = op.selection;
    for_op(i, job.ops.size(), *op.table, [&] {
      if (op.ids_on_device)
        check_ids(op, download<int64_t>(backend, op.keys, selection.count).data());
      if (op.weights_on_device && op.kind == OpKind::kUpdate) {
        check_weights(op, download<float>(backend, selection.weights, selection.count).data());
      }
      if (op.values_on_device)
        check_values(op, download<std::byte>(backend, op.values, op.bytes()).data());
    });
  }
  throw InvalidRequest("an array on the GPU held a bad id or value, and changed during the call");
}

}  // namespace hotrows
