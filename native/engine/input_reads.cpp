#include "engine/input_reads.h"

#include <utility>

#include "base/errors.h"
#include "request/validate_op.h"

namespace hotrows {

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
    table_names_.push_back(op.table);
    single.push_back(op.ids && std::exchange(op.ids->scalar, false));
    id_bytes += op.ids && !op.ids->on_device ? op.ids->data.size() : 0;
  }
  if (!(may_defer && id_bytes >= kMinDeferredBytes && validate_shapes_only())) {
    job_ = engine_->validate(std::move(request_), timeout);
    for (const Op& op : job_->ops) add_result(op);
  }
  for (size_t i = 0; i < single.size(); ++i) {
    std::vector<int64_t>& shape = results_[i].shape;
    if (single[i] && shape.size() == 2 && shape[0] == 1) shape = {shape[1]};
  }
}

void InputReads::add_result(const Op& op) { results_.push_back({op.table, op.shape, op.dtype}); }

// Returns false if the shapes are invalid. The caller then runs the full validation, which throws
// the proper error.
bool InputReads::validate_shapes_only() try {
  if (request_.ops.size() > kMaxOps) return false;
  const auto tables = engine_->catalog().find(request_);
  for (size_t i = 0; i < tables.size(); ++i) {
    OpRequest copy = request_.ops[i];  // Validation modifies the request.
    add_result(validate_shapes(copy, tables[i]));
  }
  return true;
} catch (const InvalidRequest&) {
  results_.clear();
  return false;
}

bool InputReads::stale() const {
  return std::ranges::any_of(results_,
                             [](const Result& result) { return result.table->retired.load(); });
}

uint64_t InputReads::run(const std::vector<uintptr_t>& addresses) {
  if (addresses.empty() || addresses.size() != results_.size()) {
    throw std::logic_error("the reads cannot run");
  }
  const auto job = job_ ? std::move(job_) : engine_->validate(std::move(request_), INFINITY);
  job->deadline = deadline_;
  std::vector<Destination> destinations;
  for (size_t i = 0; i < addresses.size(); ++i) {
    // The caller sized its memory for the old table, so a replacement's rows might not fit.
    if (job->ops.at(i).table != results_[i].table) throw Stale();
    destinations.push_back({reinterpret_cast<void*>(addresses[i]), nullptr});
  }
  engine_->run(*job, destinations);
  close();
  return job->version;
}

void InputReads::close() {
  job_.reset();
  results_.clear();
}

}  // namespace hotrows
