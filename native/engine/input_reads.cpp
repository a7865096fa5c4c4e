#include "engine/input_reads.h"

#include <utility>

#include "base/errors.h"
#include "request/op_groups.h"
#include "request/validate_shapes.h"

namespace hotrows {
namespace {

size_t values_read(const Op& op) { return size_t{op.selection.count} * op.table->shape().dim; }

}  // namespace

InputReads::InputReads(std::shared_ptr<Engine> engine, Request request, double timeout,
                       bool may_defer)
    : engine_(std::move(engine)), request_(std::move(request)), deadline_(deadline_after(timeout)) {
  // For fewer bytes of ids than this, validating the shapes twice costs more than deferring saves.
  constexpr size_t kMinDeferredBytes = size_t{256} << 10;
  request_.rows_on_device = true;
  // A scalar id is read as a list of one id, and that axis is then removed from the result's shape.
  std::vector<bool> single;
  size_t id_bytes = 0;
  for (OpRequest& op : request_.ops) {
    table_names_.emplace_back(op.tables().begin(), op.tables().end());
    single.push_back(op.ids && std::exchange(op.ids->scalar, false));
    id_bytes += op.ids && !op.ids->on_device ? op.ids->data.size() : 0;
  }
  if (!(may_defer && id_bytes >= kMinDeferredBytes && validate_shapes_only())) {
    job_ = engine_->validate(std::move(request_), timeout);
    for (const OpGroup& group : job_->groups)
      results_.push_back({group.first().shape, group.first().dtype});
    for (const Op& op : job_->ops) {
      tables_.push_back(op.table);
      values_ += values_read(op);
    }
  }
  for (size_t i = 0; i < single.size(); ++i) {
    std::vector<int64_t>& shape = results_[i].shape;
    if (single[i] && shape.size() == 2 && shape[0] == 1) shape = {shape[1]};
  }
}

// Returns false if the shapes are invalid. The caller then runs the full validation, which throws
// the proper error.
bool InputReads::validate_shapes_only() try {
  if (request_.table_count() > kMaxOps) return false;
  tables_ = engine_->catalog().find(request_);
  size_t first = 0;
  for (OpRequest copy : request_.ops) {  // Validation modifies the request.
    if (copy.tables().empty()) reject_no_tables();
    const Op op = validate_shapes(copy, tables_[first]);
    results_.push_back({op.shape, op.dtype});
    values_ += values_read(op);
    first += op.column.count;
  }
  return true;
} catch (const InvalidRequest&) {
  close();
  return false;
}

bool InputReads::stale() const {
  return std::ranges::any_of(tables_, [](const auto& table) { return table->retired.load(); });
}

uint64_t InputReads::run(const std::vector<uintptr_t>& addresses, const Checkpoint& checkpoint) {
  if (addresses.empty() || addresses.size() != results_.size()) {
    throw std::logic_error("the reads cannot run");
  }
  const auto job = job_ ? std::move(job_) : engine_->validate(std::move(request_), INFINITY);
  job->deadline = deadline_;
  // The caller sized its memory for the old tables, so a replacement's rows might not fit.
  if (!std::ranges::equal(job->ops, tables_, {}, &Op::table)) throw Stale();
  std::vector<Destination> destinations;
  for (uintptr_t address : addresses)
    destinations.push_back({reinterpret_cast<void*>(address), nullptr});
  engine_->run(*job, destinations, checkpoint);
  close();
  return job->version;
}

void InputReads::close() {
  job_.reset();
  results_.clear();
  values_ = 0;
  tables_.clear();
}

}  // namespace hotrows
