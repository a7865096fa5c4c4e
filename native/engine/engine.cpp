#include "engine/engine.h"

#include "base/crc32c.h"
#include "base/errors.h"
#include "request/faults.h"
#include "request/validate.h"

namespace hotrows {
namespace {

using namespace std::chrono_literals;

// A blocking caller drives the Executor for this long before it sleeps until its job is done.
constexpr auto kBlockingTimeBudget = 2ms;
// The queue has room for this many messages of the largest size, and for at least kMinQueueBytes,
// which is its size on a default server.
constexpr size_t kQueuedMessages = 4;
constexpr size_t kMinQueueBytes = size_t{1} << 30;

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, const Limits& limits)
    : backend_(std::move(backend)),
      limits_(limits),
      staging_(*backend_),
      admission_(
          {limits.max_queue, std::max(kQueuedMessages * limits.max_message_bytes, kMinQueueBytes)}),
      write_dedup_(limits.write_id_seconds),
      executor_(*backend_, write_dedup_, log_) {}

std::optional<std::string> Engine::failure() try {
  if (auto cause = executor_.failure()) return cause;
  std::lock_guard lock(probe_mutex_);
  if (!probe_memory_ && !(probe_memory_ = backend_->allocate_staging(128))) throw std::bad_alloc();
  float* value = reinterpret_cast<float*>(probe_memory_.get());
  *value = -1;
  backend_->fill(value, 1, ++probe_count_, Placement::kHost);
  if (*value != probe_count_) throw DeviceError("a kernel ended without writing its result");
  return std::nullopt;
} catch (const DeviceError& error) {
  return error.what();
}

std::unique_ptr<Job> Engine::validate(Request request, double timeout) try {
  const auto deadline = deadline_after(timeout);
  const auto id = WriteId::of(request);
  // Duplicates are detected before validation, so that a write that applied is not rejected because
  // its table has since been dropped. However, a call that reuses an old named id must not be told
  // that its write is in a table that was created later. That includes a retry, whose first attempt
  // may have been lost. Only the retry of one shard's part of a write is exempt, because
  // `validate_unsplit` checked its id before the first attempt.
  const bool may_be_old = id && id->kind == WriteIdKind::kNamed && !(id->retry && request.digest);
  const auto newest = may_be_old ? catalog_.newest_table(request) : NewestTable{};
  if (const auto version = id ? write_dedup_.find_applied(*id, newest) : std::nullopt) {
    auto duplicate = std::make_unique<Job>();
    duplicate->kind = JobKind::kWrite;
    duplicate->duplicate_of = version;
    return duplicate;
  }
  if (request.table_count() > kMaxOps) reject_op_count();
  const ValidationContext context{catalog_.find(request), request.unbounded ? nullptr : &admission_,
                                  *backend_, staging_,
                                  request.unbounded ? SIZE_MAX : limits_.max_message_bytes};
  const auto message = request.message;
  const bool logged = request.writes && log_.enabled();
  if (logged && !message.data()) throw std::logic_error("a write has no message to log");
  auto job = hotrows::validate(std::move(request), context);
  if (logged) {
    job->record = message;
    // The checksum is computed here so that it overlaps with the disk's work on earlier writes.
    job->record_checksum = crc32c(message);
  }
  job->id = id;
  job->deadline = deadline;
  return job;
} catch (const Misrouted&) {
  ++misrouted_;
  throw;
}

std::pair<uint64_t, bool> Engine::validate_unsplit(Request request) {
  request.unsplit = true;
  const auto id = WriteId::of(request);
  const bool applied = id && write_dedup_.has_named(*id, catalog_.newest_table(request));
  const uint64_t digest = request.writes ? digest_of_contents(request) : 0;
  const ValidationContext context{catalog_.find(request), &admission_, *backend_, staging_,
                                  limits_.max_message_bytes};
  hotrows::validate(std::move(request), context);
  return {digest, applied};
}

bool Engine::slow_to_reserve(const Job& job) {
  constexpr size_t kLarge = size_t{16} << 20;
  return job.kind == JobKind::kRead && job.work > kLarge;
}

void Engine::reserve(Job& job, std::span<const Destination> destinations) {
  if (job.kind != JobKind::kRead) return;
  const auto lay_out = [&](BumpAllocator block) {
    for (size_t i = 0; i < job.groups.size(); ++i) {
      const OpGroup& group = job.groups[i];
      const bool reachable = group.first().rows_on_device || backend_->shares_host_memory();
      Destination to{};
      if (!destinations.empty() && reachable) {
        to = destinations[i];
      } else {
        to.rows = block.take<std::byte>(group.bytes());
        if (group.first().reports_found) to.found = block.take<uint8_t>(group.ids());
      }
      for (Op& op : group.ops) {
        op.rows = to.rows;
        op.found = to.found ? to.found + op.column.first_id : nullptr;
      }
    }
    return block.used();
  };
  if (const size_t bytes = lay_out(BumpAllocator())) {
    job.outputs = staging_.take(bytes);
    lay_out(BumpAllocator(job.outputs.get()));
  }
}

void Engine::collect(const Job& job, std::span<const Destination> destinations) {
  if (job.error) std::rethrow_exception(job.error);
  if (job.fault && *job.fault) explain_fault(job, *backend_);
  for (size_t i = 0; i < destinations.size(); ++i) {
    const OpGroup& group = job.groups[i];
    const Op& op = group.first();
    if (!op.rows || op.rows == destinations[i].rows) continue;
    memcpy(destinations[i].rows, op.rows, group.bytes());
    if (op.found) memcpy(destinations[i].found, op.found, group.ids());
  }
}

void Engine::run(Job& job, std::span<const Destination> destinations,
                 const Checkpoint& checkpoint) {
  reserve(job, destinations);
  Job* const jobs[] = {&job};
  executor_.submit(jobs, kBlockingTimeBudget);
  try {
    while (checkpoint && !executor_.wait(job, kCheckpointInterval)) checkpoint();
  } catch (...) {
    executor_.withdraw(job);
    executor_.wait(job);
    throw;
  }
  executor_.wait(job);
  collect(job, destinations);
}

uint64_t Engine::begin_write_barrier(double timeout) {
  Job barrier;
  barrier.kind = JobKind::kWriteBarrier;
  barrier.deadline = deadline_after(timeout);
  run(barrier);
  return barrier.version;
}

uint64_t Engine::wait_for_frozen(std::vector<const Table*> tables, double timeout) {
  Job job;
  job.kind = JobKind::kWaitForFrozen;
  job.frozen_tables = std::move(tables);
  job.deadline = deadline_after(timeout);
  run(job);
  return job.version;
}

void Engine::write_draft(Request request, std::shared_ptr<Table> table) {
  const auto job = hotrows::validate(std::move(request),
                                     {{std::move(table)}, nullptr, *backend_, staging_, SIZE_MAX});
  job->fills_draft = true;
  run(*job);
}

void Engine::replay(std::span<const std::pair<uint64_t, std::span<const std::byte>>> records,
                    const std::unordered_map<std::string, uint64_t>& restored_at, int log_format) {
  std::vector<std::unique_ptr<Job>> owned;
  std::vector<Job*> jobs;
  for (const auto& [version, message] : records) {
    Request request = parse_request({.body = message, .writes = true}, SIZE_MAX);
    request.retry.reset();
    auto id = WriteId::of(request);
    if (id && log_format == 1) id->kind = WriteIdKind::kFormat1;
    const auto skip = [&, version = version](const std::string& table) {
      const auto restored = restored_at.find(table);
      return restored == restored_at.end() || restored->second >= version;
    };
    // The stamps were checked before the write was logged.
    for (OpRequest& op : request.ops) {
      op.stamp = 0;
      if (op.features) op.features->stamps.clear();
    }
    const ValidationContext context{catalog_.find(request, skip), nullptr, *backend_, staging_,
                                    SIZE_MAX};
    jobs.push_back(owned.emplace_back(hotrows::validate(std::move(request), context)).get());
    jobs.back()->id = id;
    jobs.back()->replayed_version = version;
  }
  executor_.submit(jobs, kBlockingTimeBudget);
  for (Job* job : jobs) executor_.wait(*job);
  for (Job* job : jobs) collect(*job);
}

}  // namespace hotrows
