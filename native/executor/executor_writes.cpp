// A batch of writes on its way through the Executor's phases.
#include <unordered_map>
#include <utility>

#include "base/errors.h"
#include "executor/executor.h"

namespace hotrows {
namespace {

constexpr size_t kWriteBatchWork = size_t{64} << 20;
// If a read started this recently, more are likely to come during a write.
constexpr std::chrono::milliseconds kReadsAbout(2);
// Writes may wait seconds for a pin. Looking at them on every spin would keep reads from the mutex.
constexpr std::chrono::microseconds kBetweenLooks(200);

}  // namespace

template <class Launch>
void Executor::start_preparing(Launch launch) try {
  launch();
  phase_ = Phase::kPreparing;
} catch (const OutOfMemory&) {
  turn_writes_back(std::current_exception());
}

template <class Chore>
void Executor::start_chore(Worker& worker, Chore chore) {
  chore_ = worker.run([this, chore = std::move(chore)] {
    try {
      chore();
    } catch (const Error&) {
      strings_.undo();
      throw;
    }
  });
}

bool Executor::prepare_writes() {
  if (phase_ != Phase::kIdle || !(writes_queued_ || refills_due_)) return false;
  const bool pinned = pins_;  // Only the driver starts a pin, so if there is none, none comes.
  if (pinned && writes_next_) {
    const auto now = Clock::now();
    if (now - writes_seen_ < kBetweenLooks) return false;
    writes_seen_ = now;
  }
  {
    std::lock_guard lock(mutex_);
    drop_expired(write_queue_);
    writes_queued_ = !write_queue_.empty();
    writes_next_ = false;
    auto next = write_queue_.end();
    for (auto at = write_queue_.begin(); !held_ && at != write_queue_.end(); ++at) {
      const Job& job = **at;
      if (job.frozen()) continue;
      if (pinned && job.kind == JobKind::kWrite && !job.drafts) {
        writes_next_ = true;
        continue;
      }
      if (job.kind != JobKind::kHold || !writes_next_) next = at;  // A hold passes no write.
      break;
    }
    if (next == write_queue_.end()) {
      strings_.plan({});
      if (refills_due_) start_waiting();
      return refills_due_;
    }
    if (Job* first = *next; first->kind == JobKind::kHold) {
      held_ = true;
      first->version = version_;
      write_queue_.erase(next);
      finish(*first);
      return true;
    }
    board_writes(pinned);
  }
  if (write_.jobs.empty()) return true;
  size_t index = 0;
  for (Job* job : write_.jobs) {
    for (Step& step : job->steps) step.index = index++;
  }
  const auto launch = [this] {
    strings_.add();
    write_.stream->prepare(write_.jobs);
  };
  if (strings_.plan(write_.jobs) || write_.started - last_read_ < kReadsAbout) {
    // Adding strings may take long, and so may the many launches, for which reads would wait.
    start_chore(scribe_, launch);
    phase_ = Phase::kLaunching;
  } else {
    start_preparing(launch);
  }
  return true;
}

void Executor::board_writes(bool only_drafts) {
  const size_t most = lone_writes_ ? 1 : kBatchJobs;
  if (lone_writes_) --lone_writes_;
  std::unordered_map<const Table*, bool> exclusive;  // For each keyed table on board.
  const auto clashes = [&](const Step& step) {
    const auto other = exclusive.find(step.table);
    return other != exclusive.end() && (other->second || step.exclusive());
  };
  size_t work = 0;
  for (auto at = write_queue_.begin(); at != write_queue_.end() && write_.jobs.size() < most;) {
    Job* job = *at;
    if (job->frozen() || (only_drafts && job->kind == JobKind::kWrite && !job->drafts)) {
      writes_next_ |= !job->frozen();
      ++at;
      continue;
    }
    work += job->work;
    if (job->kind == JobKind::kHold || (work > kWriteBatchWork && !write_.jobs.empty())) break;
    // A write's twin waits to learn whether it applied.
    const auto twin = [&](const Job* other) { return other->id && other->id->same(*job->id); };
    if (job->id && std::ranges::any_of(write_.jobs, twin)) break;
    if (std::ranges::any_of(job->steps, clashes)) break;
    at = write_queue_.erase(at);
    if (!job->logged_as && answer_repeat(*job)) continue;
    for (const Step& step : job->steps) {
      if (step.table->keyed()) exclusive[step.table] = step.exclusive();
    }
    board(write_, job, write_stats_);
  }
}

bool Executor::answer_repeat(Job& job) try {
  const auto version = job.id ? ledger_.recall(*job.id) : std::nullopt;
  if (!version) return false;
  job.version = *version;
  finish(job);
  return true;
} catch (const Error&) {
  fail(job, std::current_exception());
  return true;
}

// A batch that cannot go on is taken again singly, so that only the writes at fault are refused.
void Executor::turn_writes_back(std::exception_ptr error) {
  std::lock_guard lock(mutex_);
  if (write_.jobs.size() == 1) {
    fail(*write_.jobs[0], std::move(error));
  } else {
    for (Job* job : write_.jobs) {
      *job->fault = 0;
      for (const Op& op : job->ops) std::ranges::fill(op.tallies, Tally{});
    }
    lone_writes_ = write_.jobs.size();
    write_queue_.insert(write_queue_.begin(), write_.jobs.begin(), write_.jobs.end());
    writes_queued_ = true;
  }
  write_.jobs.clear();
  grows_ = logged_ = false;
  phase_ = Phase::kIdle;
}

bool Executor::advance_writes() {
  const Phase before = phase_;
  const auto chore_done = [&] {
    return chore_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  if (phase_ == Phase::kLaunching && chore_done()) start_preparing([&] { chore_.get(); });
  if (phase_ == Phase::kPreparing && write_.stream->done()) grow_tables();
  if (phase_ == Phase::kGrowing && chore_done()) await_growth();
  if (phase_ == Phase::kLogging && chore_done()) await_log();
  const auto idle = [](const Flight& flight) { return flight.jobs.empty(); };
  if (phase_ == Phase::kWaiting && std::ranges::all_of(reads_, idle)) {
    write_.started += Clock::now() - waiting_since_;  // The wait was no time on the device.
    phase_ = Phase::kApplying;
    apply_writes();
  } else if (phase_ == Phase::kApplying && write_.stream->done()) {
    publish_writes();
    if (const bool grew = std::exchange(grows_, false); grew || strings_.has_erasures()) {
      chore_ = worker_.run([this, grew] {
        if (grew) growth_.tidy();
        strings_.erase();
      });
    }
    phase_ = Phase::kTidying;
  }
  if (phase_ == Phase::kTidying && (!chore_.valid() || chore_done())) {
    if (chore_.valid()) chore_.get();
    if (!write_.jobs.empty()) land(write_, write_stats_);
    phase_ = Phase::kIdle;
  }
  return phase_ != before;
}

void Executor::grow_tables() {
  grows_ = growth_.plan(write_.jobs);
  if (!grows_) return log_writes();
  start_chore(worker_, [this] { growth_.stage(); });
  phase_ = Phase::kGrowing;
}

void Executor::await_growth() try {
  chore_.get();
  log_writes();
} catch (const Error&) {
  write_.stream->abandon();
  turn_writes_back(std::current_exception());
}

// Gives each write its version, or its error.
void Executor::decide_writes() {
  const auto now = Clock::now();
  uint64_t version = version_;
  for (Job* job : write_.jobs) {
    // It may have waited long, and its caller may have given up on it.
    if (job->withdrawn || job->deadline <= now) job->error = timed_out();
    if (job->failed() || job->drafts) continue;
    job->version = version = job->logged_as ? job->logged_as : version + 1;
  }
}

void Executor::log_writes() {
  if (!log_.on()) return start_waiting();
  decide_writes();
  std::vector<Job*> jobs = write_.jobs;
  std::erase_if(jobs, [](const Job* job) { return job->failed() || job->drafts; });
  if (jobs.empty()) return start_waiting();
  waiting_since_ = Clock::now();
  start_chore(scribe_, [this, jobs = std::move(jobs), grows = grows_] {
    try {
      log_.append(jobs);
    } catch (const Error&) {
      if (grows) growth_.tidy();
      throw;
    }
  });
  logged_ = true;
  phase_ = Phase::kLogging;
}

void Executor::await_log() try {
  write_.started += Clock::now() - waiting_since_;  // That was no time on the device.
  chore_.get();
  start_waiting();
} catch (const OutcomeUnknown&) {
  write_.stream->abandon();
  // Another try could only end in a refusal, which would pass for proof that nothing changed.
  for (Job* job : write_.jobs) {
    if (!job->failed()) job->error = std::current_exception();
  }
  grows_ = logged_ = false;
  phase_ = Phase::kTidying;
} catch (const Error&) {
  write_.stream->abandon();
  turn_writes_back(std::current_exception());
}

void Executor::start_waiting() {
  waiting_since_ = Clock::now();
  phase_ = Phase::kWaiting;
}

void Executor::publish_writes() {
  for (Job* job : write_.jobs) {
    if (job->failed()) continue;
    for (const Step& step : job->steps) {
      if (step.resizes()) step.table->set_size(*step.size_after);
      // A step that is replayed from the log was counted when it was first taken.
      if (step.saturated && *step.saturated && !job->logged_as) step.table->count_saturated_step();
    }
    if (job->drafts) continue;
    for (const Step& step : job->steps) step.table->mark_changed(job->version);
    if (job->version > version_) version_ = job->version;
    if (job->id) ledger_.record(*job->id, job->version);
  }
  logged_ = false;
  end_refills();
}

void Executor::apply_writes() {
  if (grows_) growth_.commit();
  for (Refill& refill : refills_) refill.ages = refill.table->begin_refill();
  // A table's nth step of the batch goes in the nth wave: two writes are always two steps.
  waves_.clear();
  if (!logged_) decide_writes();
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
