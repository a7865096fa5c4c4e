#include "executor/write_pipeline.h"

#include <unordered_map>
#include <utility>

#include "base/errors.h"

namespace hotrows {
namespace {

using Pause = TableAccess::Pause;

// Most batches are prepared within this time, and then go to the thread to be logged.
constexpr std::chrono::microseconds kUsualPreparation(300);
// Even allocating the scratch memory for a write of this much work would delay other requests.
constexpr size_t kSlowToLaunch = size_t{512} << 20;
constexpr uint32_t kSlowToLaunchIds = 1 << 19;

bool slow_to_launch(const Job* job) {
  return job->work > kSlowToLaunch || std::ranges::any_of(job->steps, [](const Step& step) {
           return step.count > kSlowToLaunchIds;
         });
}

}  // namespace

WritePipeline::WritePipeline(Backend& backend, StreamKind kind, JobTracker& tracker,
                             Versions& versions, WriteDedup& write_dedup,
                             const std::atomic<bool>& stops_growing)
    : tracker_(tracker),
      versions_(versions),
      write_dedup_(write_dedup),
      stops_growing_(stops_growing),
      takes_small_writes_(kind == StreamKind::kSmallWrites),
      stream_(backend.make_stream(kind)) {}

template <class Launch>
void WritePipeline::start_preparing(Launch launch) try {
  if (versions_.logged()) thread_.expect_task(kUsualPreparation);
  launch();
  phase_ = Phase::kPreparing;
} catch (const OutOfMemory&) {
  retry_or_fail(/*lacked_memory=*/true);
}

// Runs a task on the thread. If it throws an Error, the strings that the batch added to
// dictionaries are removed again.
template <class Task>
void WritePipeline::start_task(Phase phase, Task task) {
  phase_ = phase;
  task_ = thread_.run([this, task = std::move(task)] {
    try {
      task();
    } catch (const Error&) {
      string_changes_.undo();
      throw;
    }
  });
}

void WritePipeline::start(Batch batch, bool reads_expected) {
  batch_ = std::move(batch);
  started_ = Clock::now();
  const auto claim = [&](Table* table) {
    if (!std::exchange(table->access.in_write_batch, true)) tables_.push_back(table);
  };
  size_t index = 0;
  for (Job* job : batch_.jobs) {
    job->times.started = started_;
    for (Step& step : job->steps) {
      step.index = index++;
      claim(step.table);
    }
  }
  for (const Refill& refill : batch_.refills) claim(refill.table.get());
  // All small writes share one pipeline, so it must never have to wait for a large read.
  if (takes_small_writes_) pause_reads(Pause::kLargeReads);

  const bool has_strings = string_changes_.plan(batch_.jobs);
  if (batch_.jobs.empty()) return wait_for_reads();
  const auto launch = [this] {
    string_changes_.add();
    stream_->prepare(batch_.jobs);
  };
  if (has_strings || reads_expected || std::ranges::any_of(batch_.jobs, slow_to_launch)) {
    start_task(Phase::kLaunching, launch);
  } else {
    start_preparing(launch);
  }
}

bool WritePipeline::advance() {
  const Phase before = phase_;
  if (phase_ == Phase::kLaunching && is_ready(task_)) start_preparing([&] { task_.get(); });
  if (phase_ == Phase::kPreparing && stream_->done()) grow_tables();
  if (phase_ == Phase::kGrowing && is_ready(task_)) finish_growth();
  if (phase_ == Phase::kLogging && is_ready(task_)) finish_logging();
  if (phase_ == Phase::kApplying && stream_->done()) publish();
  if (phase_ == Phase::kCleaningUp && (!task_.valid() || is_ready(task_))) {
    if (task_.valid()) task_.get();
    tracker_.finish_batch(end_batch(), Clock::now() - started_);
  }
  return phase_ != before;
}

void WritePipeline::withdraw_expired(Clock::time_point now) {
  if (phase_ > Phase::kPreparing) return;
  for (Job* job : batch_.jobs) {
    if (job->abandoned(now)) job->withdrawn = true;
  }
}

void WritePipeline::grow_tables() {
  for (Job* job : batch_.jobs) {
    // The backend may have left such a job half prepared.
    if (job->withdrawn) job->error = timed_out(*job);
    for (Op& op : job->ops) op.collect_counters(op.selection.count);
  }
  grows_ = growth_.plan(batch_.jobs);
  if (!grows_) return log_writes();
  // Growth goes on past the writes' deadlines, and the table keeps the memory. Otherwise writers
  // with short timeouts could never get a large table to grow.
  start_task(Phase::kGrowing, [this] {
    growth_.stage([this] {
      if (stops_growing_) throw Unavailable("the server is stopping, and did not run this request");
    });
  });
}

void WritePipeline::finish_growth() try {
  task_.get();
  log_writes();
} catch (const Error&) {
  stream_->abandon();
  retry_or_fail(/*lacked_memory=*/true);
}

void WritePipeline::log_writes() {
  const auto needs_record = [](const Job* job) { return !job->failed() && !job->fills_draft; };
  if (!versions_.logged() || std::ranges::none_of(batch_.jobs, needs_record))
    return wait_for_reads();
  waiting_since_ = Clock::now();
  logged_ = true;
  start_task(Phase::kLogging, [this] {
    try {
      versions_.commit(batch_.jobs, first_version_);
    } catch (const Error&) {
      if (grows_) growth_.clean_up();
      throw;
    }
  });
}

void WritePipeline::finish_logging() try {
  const auto logging = Clock::now() - waiting_since_;
  started_ += logging;
  for (Job* job : batch_.jobs) job->times.logging = logging;
  task_.get();
  wait_for_reads();
} catch (const OutcomeUnknown&) {
  stream_->abandon();
  // The writes are not retried. A retry could only be rejected, and a rejection would wrongly tell
  // the caller that nothing was written.
  for (Job* job : batch_.jobs) {
    if (!job->failed()) job->error = std::current_exception();
  }
  phase_ = Phase::kCleaningUp;
} catch (const Error&) {
  stream_->abandon();
  retry_or_fail(/*lacked_memory=*/false);
}

void WritePipeline::wait_for_reads() {
  waiting_since_ = Clock::now();
  phase_ = Phase::kWaitingForReads;
}

bool WritePipeline::pause_reads_and_apply() {
  if (phase_ != Phase::kLogging && phase_ != Phase::kWaitingForReads) return false;
  // If a later version is visible, a read would report that version without having these writes.
  const bool overtaken = first_version_ && first_version_ < versions_.visible();
  if (phase_ == Phase::kLogging) {
    if (overtaken) pause_reads(Pause::kAllReads);
    return false;
  }
  const auto any_table_has = [&](uint32_t TableAccess::* reads) {
    return std::ranges::any_of(tables_, [&](const Table* table) { return table->access.*reads; });
  };
  // Small reads go on for as long as the batch has to wait for a large read anyway.
  const bool waits_for_large = any_table_has(&TableAccess::running_large_reads);
  pause_reads(waits_for_large && !overtaken ? Pause::kLargeReads : Pause::kAllReads);
  if (waits_for_large || any_table_has(&TableAccess::running_small_reads)) return false;
  apply();
  return true;
}

void WritePipeline::pause_reads(Pause pause) {
  for (Table* table : tables_) table->access.pause = pause;
}

void WritePipeline::apply() {
  started_ += Clock::now() - waiting_since_;
  phase_ = Phase::kApplying;
  if (grows_) growth_.commit();
  for (Refill& refill : batch_.refills) refill.ages = refill.table->begin_refill();
  if (!versions_.logged()) versions_.commit(batch_.jobs, first_version_);
  // The steps of a wave run at once, so a table's nth step in the batch goes in the nth wave. Two
  // writes are never merged into one optimizer step.
  waves_.clear();
  std::unordered_map<const Table*, size_t> steps_so_far;
  for (Job* job : batch_.jobs) {
    if (job->failed()) continue;
    for (Step& step : job->steps) {
      if (step.kind == OpKind::kUpdate) step.rule = step.table->next_step(step.lr);
      const size_t wave = steps_so_far[step.table]++;
      if (wave == waves_.size()) waves_.emplace_back();
      waves_[wave].push_back(&step);
    }
  }
  stream_->apply(waves_, batch_.refills);
}

// Records the effects of an applied batch: table sizes, the new version and the write ids.
void WritePipeline::publish() {
  for (Job* job : batch_.jobs) {
    if (job->failed()) continue;
    for (const Step& step : job->steps) {
      if (step.resizes()) step.table->set_size(*step.size_after);
      // A step that is replayed from the log was already counted when it first ran.
      if (step.saturated && *step.saturated && !job->replayed_version)
        step.table->count_saturated_step();
    }
    if (job->fills_draft) continue;
    for (const Step& step : job->steps) step.table->mark_changed(job->version);
    versions_.publish(job->version);
    if (job->id) write_dedup_.record(*job->id, job->version);
  }
  pause_reads(Pause::kNone);
  phase_ = Phase::kCleaningUp;
  if (!grows_ && !string_changes_.has_erasures()) return;
  task_ = thread_.run([this] {
    if (grows_) growth_.clean_up();
    string_changes_.erase();
  });
}

// Handles the current exception, after which the batch cannot continue. Several writes are left for
// a retry. So is a single one, once, if other pipelines may have had the memory that it lacked.
void WritePipeline::retry_or_fail(bool lacked_memory) {
  std::vector<Job*> jobs = end_batch();
  if (jobs.size() == 1 && (jobs[0]->runs_alone || !lacked_memory))
    return tracker_.fail(*jobs[0], std::current_exception());
  for (Job* job : jobs) {
    *job->fault = 0;
    for (Op& op : job->ops) {
      op.collect_counters(op.selection.count);
      op.counters = {};
    }
    job->runs_alone = true;
  }
  retries_ = std::move(jobs);
}

// Gives up the tables, and returns the jobs. This comes before the jobs end, because a job may hold
// the last reference to a table.
std::vector<Job*> WritePipeline::end_batch() {
  pause_reads(Pause::kNone);
  for (Table* table : tables_) table->access.in_write_batch = false;
  tables_.clear();
  // A refill may also hold the last reference, and freeing a table is slow.
  if (!batch_.refills.empty())
    thread_.run([released = std::exchange(batch_.refills, {})]() mutable { released.clear(); });
  grows_ = logged_ = false;
  first_version_ = 0;
  phase_ = Phase::kIdle;
  return std::exchange(batch_.jobs, {});
}

void WritePipeline::wait_until_stopped() {
  if (task_.valid()) std::exchange(task_, {}).wait();
  stream_->wait_until_stopped();
}

void WritePipeline::fail(const std::string& message) {
  const auto error = logged_ || phase_ >= Phase::kApplying
                         ? std::make_exception_ptr(OutcomeUnknown(message))
                         : std::make_exception_ptr(Unavailable(message));
  for (Job* job : end_batch()) tracker_.fail(*job, error);
}

}  // namespace hotrows
