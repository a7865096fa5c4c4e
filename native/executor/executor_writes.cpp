// This file takes a batch of writes through the Executor's phases: preparing, growing tables,
// logging, waiting for reads, applying and cleaning up.
#include <unordered_map>
#include <utility>

#include "base/errors.h"
#include "executor/executor.h"

namespace hotrows {
namespace {

constexpr size_t kWriteBatchWork = size_t{64} << 20;
// If a read started this recently, more reads are likely to arrive during a write.
constexpr std::chrono::milliseconds kRecentRead(2);
// Writes may wait seconds for a search. Examining them on every spin would keep the mutex from
// reads, so the queue is polled at this interval.
constexpr std::chrono::microseconds kQueuePollInterval(200);
// Most batches are prepared within this time, and then go to the log thread.
constexpr std::chrono::microseconds kUsualPreparation(300);

}  // namespace

template <class Launch>
void Executor::start_preparing(Launch launch) try {
  if (log_.enabled()) log_thread_.expect_task(kUsualPreparation);
  launch();
  phase_ = Phase::kPreparing;
} catch (const OutOfMemory&) {
  requeue_or_fail_writes(std::current_exception());
}

template <class Task>
void Executor::start_task(BackgroundThread& thread, Task task) {
  task_ = thread.run([this, task = std::move(task)] {
    try {
      task();
    } catch (const Error&) {
      string_changes_.undo();
      throw;
    }
  });
}

bool Executor::prepare_writes() {
  if (phase_ != Phase::kIdle || !(writes_queued_ || refills_due_)) return false;
  // Only the driving thread starts searches, so none can start during this call.
  const bool searching = running_searches_;
  if (searching && write_waits_for_search_) {
    const auto now = Clock::now();
    if (now - write_queue_polled_ < kQueuePollInterval) return false;
    write_queue_polled_ = now;
  }
  {
    std::lock_guard lock(mutex_);
    drop_expired(write_queue_);
    writes_queued_ = !write_queue_.empty();
    write_waits_for_search_ = false;
    auto next = write_queue_.end();
    for (auto at = write_queue_.begin(); !barrier_active_ && at != write_queue_.end(); ++at) {
      const Job& job = **at;
      if (job.frozen()) continue;
      if (searching && job.kind == JobKind::kWrite && !job.fills_draft) {
        write_waits_for_search_ = true;
        continue;
      }
      // A barrier may not overtake a write that is waiting for a search.
      if (job.kind != JobKind::kWriteBarrier || !write_waits_for_search_) next = at;
      break;
    }
    if (next == write_queue_.end()) {
      string_changes_.plan({});
      if (refills_due_) wait_for_reads();
      return refills_due_;
    }
    if (Job* first = *next; first->kind == JobKind::kWriteBarrier) {
      barrier_active_ = true;
      first->version = version_;
      write_queue_.erase(next);
      finish(*first);
      return true;
    }
    fill_write_batch(searching);
  }
  if (write_.jobs.empty()) return true;
  size_t index = 0;
  for (Job* job : write_.jobs) {
    for (Step& step : job->steps) step.index = index++;
  }
  const auto launch = [this] {
    string_changes_.add();
    write_.stream->prepare(write_.jobs);
  };
  if (string_changes_.plan(write_.jobs) || write_.started - last_read_ < kRecentRead) {
    // Adding strings and launching many kernels can both be slow. They run on another thread, so
    // that this thread stays free to launch reads.
    start_task(log_thread_, launch);
    phase_ = Phase::kLaunching;
  } else {
    start_preparing(launch);
  }
  return true;
}

void Executor::fill_write_batch(bool only_drafts) {
  const size_t max_jobs = unbatched_writes_ ? 1 : kMaxBatchJobs;
  if (unbatched_writes_) --unbatched_writes_;
  // For each keyed table in the batch, this says whether its step is exclusive.
  std::unordered_map<const Table*, bool> exclusive;
  const auto conflicts = [&](const Step& step) {
    const auto other = exclusive.find(step.table);
    return other != exclusive.end() && (other->second || step.exclusive());
  };
  size_t work = 0;
  for (auto at = write_queue_.begin(); at != write_queue_.end() && write_.jobs.size() < max_jobs;) {
    Job* job = *at;
    if (job->frozen() || (only_drafts && job->kind == JobKind::kWrite && !job->fills_draft)) {
      write_waits_for_search_ |= !job->frozen();
      ++at;
      continue;
    }
    work += job->work;
    if (job->kind == JobKind::kWriteBarrier || (work > kWriteBatchWork && !write_.jobs.empty()))
      break;
    // A duplicate of a write in this batch waits for the next batch, when the outcome is known.
    const auto duplicate = [&](const Job* other) { return other->id && other->id->same(*job->id); };
    if (job->id && std::ranges::any_of(write_.jobs, duplicate)) break;
    if (std::ranges::any_of(job->steps, conflicts)) break;
    at = write_queue_.erase(at);
    if (!job->replayed_version && answer_duplicate(*job)) continue;
    for (const Step& step : job->steps) {
      if (step.table->keyed()) exclusive[step.table] = step.exclusive();
    }
    add_to_batch(write_, job, write_stats_);
  }
}

// Finishes a write whose id is already known, or cannot be decided, and returns whether it did so.
bool Executor::answer_duplicate(Job& job) try {
  const auto version = job.id ? write_dedup_.find_applied(*job.id) : std::nullopt;
  if (!version) return false;
  job.version = *version;
  finish(job);
  return true;
} catch (const Error&) {
  fail(job, std::current_exception());
  return true;
}

// Handles a batch that cannot continue. A single write fails. Several writes are queued again to
// run one at a time, so that only those that cause the error are rejected.
void Executor::requeue_or_fail_writes(std::exception_ptr error) {
  std::lock_guard lock(mutex_);
  if (write_.jobs.size() == 1) {
    fail(*write_.jobs[0], std::move(error));
  } else {
    for (Job* job : write_.jobs) {
      *job->fault = 0;
      for (const Op& op : job->ops) std::ranges::fill(op.block_counters, IdCounters{});
    }
    unbatched_writes_ = write_.jobs.size();
    write_queue_.insert(write_queue_.begin(), write_.jobs.begin(), write_.jobs.end());
    writes_queued_ = true;
  }
  write_.jobs.clear();
  grows_ = logged_ = false;
  phase_ = Phase::kIdle;
}

bool Executor::advance_writes() {
  const Phase before = phase_;
  const auto task_done = [&] {
    return task_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  if (phase_ == Phase::kLaunching && task_done()) start_preparing([&] { task_.get(); });
  if (phase_ == Phase::kPreparing && write_.stream->done()) grow_tables();
  if (phase_ == Phase::kGrowing && task_done()) finish_growth();
  if (phase_ == Phase::kLogging && task_done()) finish_logging();
  const auto idle = [](const Batch& batch) { return batch.jobs.empty(); };
  if (phase_ == Phase::kWaitingForReads && std::ranges::all_of(reads_, idle)) {
    // The wait does not count as time on the device.
    write_.started += Clock::now() - waiting_since_;
    phase_ = Phase::kApplying;
    apply_writes();
  } else if (phase_ == Phase::kApplying && write_.stream->done()) {
    publish_writes();
    if (const bool grew = std::exchange(grows_, false); grew || string_changes_.has_erasures()) {
      task_ = growth_thread_.run([this, grew] {
        if (grew) growth_.clean_up();
        string_changes_.erase();
      });
    }
    phase_ = Phase::kCleaningUp;
  }
  if (phase_ == Phase::kCleaningUp && (!task_.valid() || task_done())) {
    if (task_.valid()) task_.get();
    if (!write_.jobs.empty()) finish_batch(write_, write_stats_);
    phase_ = Phase::kIdle;
  }
  return phase_ != before;
}

void Executor::grow_tables() {
  grows_ = growth_.plan(write_.jobs);
  if (!grows_) return log_writes();
  start_task(growth_thread_, [this] { growth_.stage(); });
  phase_ = Phase::kGrowing;
}

void Executor::finish_growth() try {
  task_.get();
  log_writes();
} catch (const Error&) {
  write_.stream->abandon();
  requeue_or_fail_writes(std::current_exception());
}

// Assigns a version to each write, or a Timeout if it has expired or been withdrawn.
void Executor::assign_versions() {
  const auto now = Clock::now();
  uint64_t version = version_;
  for (Job* job : write_.jobs) {
    // This is the last point at which a write can time out or be withdrawn.
    if (job->withdrawn || job->deadline <= now) job->error = timed_out();
    if (job->failed() || job->fills_draft) continue;
    job->version = version = job->replayed_version ? job->replayed_version : version + 1;
  }
}

void Executor::log_writes() {
  if (!log_.enabled()) return wait_for_reads();
  assign_versions();
  std::vector<Job*> jobs = write_.jobs;
  std::erase_if(jobs, [](const Job* job) { return job->failed() || job->fills_draft; });
  if (jobs.empty()) return wait_for_reads();
  waiting_since_ = Clock::now();
  start_task(log_thread_, [this, jobs = std::move(jobs), grows = grows_] {
    try {
      log_.append(jobs);
    } catch (const Error&) {
      if (grows) growth_.clean_up();
      throw;
    }
  });
  logged_ = true;
  phase_ = Phase::kLogging;
}

void Executor::finish_logging() try {
  write_.started += Clock::now() - waiting_since_;  // Logging does not count as time on the device.
  for (Job* job : write_.jobs) job->times.logging = Clock::now() - waiting_since_;
  task_.get();
  wait_for_reads();
} catch (const OutcomeUnknown&) {
  write_.stream->abandon();
  // The writes are not retried. A retry could only be rejected, and a rejection would wrongly tell
  // the caller that nothing was written.
  for (Job* job : write_.jobs) {
    if (!job->failed()) job->error = std::current_exception();
  }
  grows_ = logged_ = false;
  phase_ = Phase::kCleaningUp;
} catch (const Error&) {
  write_.stream->abandon();
  requeue_or_fail_writes(std::current_exception());
}

void Executor::wait_for_reads() {
  waiting_since_ = Clock::now();
  phase_ = Phase::kWaitingForReads;
}

// Records the effects of an applied batch: table sizes, the new version and the write ids.
void Executor::publish_writes() {
  for (Job* job : write_.jobs) {
    if (job->failed()) continue;
    for (const Step& step : job->steps) {
      if (step.resizes()) step.table->set_size(*step.size_after);
      // A step that is replayed from the log was already counted when it first ran.
      if (step.saturated && *step.saturated && !job->replayed_version)
        step.table->count_saturated_step();
    }
    if (job->fills_draft) continue;
    for (const Step& step : job->steps) step.table->mark_changed(job->version);
    if (job->version > version_) version_ = job->version;
    if (job->id) write_dedup_.record(*job->id, job->version);
  }
  logged_ = false;
  end_refills();
}

void Executor::apply_writes() {
  if (grows_) growth_.commit();
  for (Refill& refill : refills_) refill.ages = refill.table->begin_refill();
  // The steps of a wave run at once, so a table's nth step in the batch goes in the nth wave. Two
  // writes are never merged into one optimizer step.
  waves_.clear();
  if (!logged_) assign_versions();
  std::unordered_map<const Table*, size_t> steps_so_far;
  for (Job* job : write_.jobs) {
    if (job->failed()) continue;
    for (Step& step : job->steps) {
      if (step.kind == OpKind::kUpdate) step.rule = step.table->next_step(step.lr);
      const size_t wave = steps_so_far[step.table]++;
      if (wave == waves_.size()) waves_.emplace_back();
      waves_[wave].push_back(&step);
    }
  }
  write_.stream->apply(waves_, refills_);
}

}  // namespace hotrows
