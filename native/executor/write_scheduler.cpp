#include "executor/write_scheduler.h"

#include <unordered_map>
#include <utility>

#include "base/errors.h"

namespace hotrows {
namespace {

// These limit the work in a batch of small writes and in a batch of large ones, in bytes.
constexpr size_t kSmallBatchWork = size_t{16} << 20, kLargeBatchWork = size_t{64} << 20;
constexpr size_t kMaxLargeBatches = 3;

template <class Test>
bool any_table(const Job& job, Test test) {
  return std::ranges::any_of(job.steps, [&](const Step& step) { return test(step.table->access); });
}

bool frozen(const Job& job) {
  return any_table(job, [](const TableAccess& access) { return access.freezes > 0; });
}

bool has_versioned_writes(const std::unique_ptr<WritePipeline>& pipeline) {
  return !std::ranges::all_of(pipeline->jobs(), &Job::fills_draft);
}

}  // namespace

// A `BatchBuilder` collects the writes of one batch, and knows which others may join them.
class WriteScheduler::BatchBuilder {
 public:
  explicit BatchBuilder(bool small) : small_(small) {}

  std::vector<Job*> jobs;

  bool small() const { return small_; }
  bool full() const {
    return jobs.size() == kMaxBatchJobs || (!jobs.empty() && jobs[0]->runs_alone);
  }

  bool accepts(const Job& job) const {
    if (jobs.empty()) return is_small(job) == small_;
    if (job.runs_alone || work_ + job.work > (small_ ? kSmallBatchWork : kLargeBatchWork))
      return false;
    const auto fits = [&](const Step& step) {
      const auto use = tables_.find(step.table);
      // A large batch takes no further table, whose writes would otherwise have to wait for it.
      if (use == tables_.end()) return small_;
      return !use->second.exclusive && !step.exclusive();
    };
    return std::ranges::all_of(job.steps, fits) && (!small_ || is_small(job));
  }

  void add(Job& job) {
    jobs.push_back(&job);
    work_ += job.work;
    for (const Step& step : job.steps) {
      TableUse& use = tables_[step.table];
      use.exclusive = step.exclusive();
      use.ids += step.count;
    }
  }

 private:
  // A `TableUse` sums up the batch's steps on one table.
  struct TableUse {
    bool exclusive = false;
    uint64_t ids = 0;
  };

  // Returns whether the write is sure to be quick as a part of this batch. It is not if a table
  // would grow in case all its ids were new, or if it might have to wait for a large read.
  bool is_small(const Job& job) const {
    return !job.large() && std::ranges::none_of(job.steps, [&](const Step& step) {
      const auto use = tables_.find(step.table);
      const uint64_t ids = step.count + (use == tables_.end() ? 0 : use->second.ids);
      const uint64_t new_keys = step.kind == OpKind::kDelete ? 0 : ids;
      Table& table = *step.table;
      return table.access.large_reads > 0 ||
             table.lacks({new_keys, step.kind == OpKind::kUpdate}) ||
             (table.settings().string_keys && table.dictionary().would_grow(new_keys));
    });
  }

  const bool small_;
  size_t work_ = 0;
  std::unordered_map<const Table*, TableUse> tables_;
};

WriteScheduler::WriteScheduler(Backend& backend, JobTracker& tracker, Versions& versions,
                               WriteDedup& write_dedup)
    : tracker_(tracker), write_dedup_(write_dedup), versions_(versions) {
  for (auto& pipeline : pipelines_) {
    const auto kind =
        &pipeline == &pipelines_[0] ? StreamKind::kSmallWrites : StreamKind::kLargeWrites;
    pipeline = std::make_unique<WritePipeline>(backend, kind, tracker, versions, write_dedup,
                                               stops_growing_);
  }
}

void WriteScheduler::add(Job& job) {
  if (job.kind == JobKind::kWrite) queue_.push_back(&job);
  if (job.kind == JobKind::kWriteBarrier) barriers_.push_back(&job);
  if (job.kind == JobKind::kWaitForFrozen) waiting_for_frozen_.push_back(&job);
  changed_ = true;
}

void WriteScheduler::add_refill(const std::shared_ptr<Table>& table) {
  if (std::ranges::find(refills_, table, &Refill::table) != refills_.end()) return;
  refills_.push_back({table});
  changed_ = refilling_ = true;
}

bool WriteScheduler::has_earlier_write(std::span<Table* const> tables,
                                       Clock::time_point time) const {
  const auto writes_to_one = [&](const Step& step) {
    return std::ranges::find(tables, step.table) != tables.end();
  };
  return std::ranges::any_of(queue_, [&](const Job* job) {
    return job->times.submitted < time && std::ranges::any_of(job->steps, writes_to_one) &&
           !frozen(*job);
  });
}

bool WriteScheduler::advance() {
  bool moved = false;
  for (auto& pipeline : pipelines_) {
    if (pipeline->idle() || !pipeline->advance()) continue;
    moved = true;
    changed_ |= pipeline->idle();
    queue_retries(*pipeline);
  }
  for (auto& pipeline : pipelines_) moved |= pipeline->pause_reads_and_apply();
  return moved;
}

bool WriteScheduler::start_batches(bool reads_expected) {
  if (!std::exchange(changed_, false)) return false;
  const size_t queued = queue_.size();
  bool moved = finish_waits_for_frozen();
  moved |= start_batch(*pipelines_[0], reads_expected);
  for (auto& pipeline : std::span(pipelines_).subspan(1)) {
    if (!pipeline->idle()) continue;
    if (!start_batch(*pipeline, reads_expected)) break;
    moved = true;
  }
  moved |= start_barrier();
  // A batch may have failed at once, and left its pipeline idle again.
  changed_ = moved = moved || queue_.size() != queued;
  if (refills_.empty() && std::ranges::all_of(pipelines_, &WritePipeline::idle)) refilling_ = false;
  return moved;
}

bool WriteScheduler::start_batch(WritePipeline& pipeline, bool reads_expected) {
  const bool small = &pipeline == pipelines_[0].get();
  if (!pipeline.idle() || (queue_.empty() && refills_.empty())) return false;
  BatchBuilder batch(small);
  fill(batch);
  if (small && batch.jobs.empty()) return false;
  std::vector<Refill> refills = take_refills(batch.jobs);
  if (batch.jobs.empty() && refills.empty()) return false;
  pipeline.start({std::move(batch.jobs), std::move(refills)}, reads_expected);
  queue_retries(pipeline);
  return true;
}

// Retries go to the front of the queue at once, so that no later write to their tables passes them.
void WriteScheduler::queue_retries(WritePipeline& pipeline) {
  const std::vector<Job*> retries = pipeline.take_retries();
  queue_.insert(queue_.begin(), retries.begin(), retries.end());
}

bool WriteScheduler::finish_waits_for_frozen() {
  if (barrier_active_) return false;  // A switch may be half done, so the version would mislead.
  return std::erase_if(waiting_for_frozen_, [&](Job* job) {
    const auto written = [](const Table* table) { return table->access.in_write_batch; };
    if (std::ranges::any_of(job->frozen_tables, written)) return false;
    job->version = versions_.visible();
    tracker_.finish(*job);
    return true;
  });
}

// A barrier waits for the running writes, but not for those that are kept in the queue.
bool WriteScheduler::start_barrier() {
  if (barriers_.empty() || barrier_active_ || std::ranges::any_of(pipelines_, has_versioned_writes))
    return false;
  Job& barrier = *barriers_.front();
  barriers_.pop_front();
  barrier_active_ = true;
  barrier.version = versions_.visible();
  tracker_.finish(barrier);
  return true;
}

WriteScheduler::Running WriteScheduler::describe_running() const {
  const auto large_retry = [](const Job* job) { return job->large() && job->runs_alone; };
  Running running{.barrier = barrier_active_};
  size_t large_batches = 0;
  bool retries = !queue_.empty() && large_retry(queue_.front());
  for (const auto& pipeline : std::span(pipelines_).subspan(1)) {
    if (pipeline->jobs().empty()) continue;
    const bool large = std::ranges::any_of(pipeline->jobs(), &Job::large);
    large_batches += large;
    retries |= large_retry(pipeline->jobs()[0]);
    running.slow_writes |= has_versioned_writes(pipeline);
    running.large_writes |= large && has_versioned_writes(pipeline);
  }
  // A large write that found no memory is tried again while no other large write has any.
  running.admits_large = large_batches < (retries ? 1 : kMaxLargeBatches);
  return running;
}

// While a barrier waits for running writes, later writes may go on if they will end sooner than
// those.
bool WriteScheduler::waits_for_barrier(const Job& job, const Running& running, bool small) const {
  if (job.fills_draft) return false;
  if (running.barrier) return true;
  if (barriers_.empty() || job.times.submitted <= barriers_.front()->times.submitted) return false;
  return job.large() || !(small ? running.slow_writes : running.large_writes);
}

// Moves the writes that can start from the queue to `batch`. Another thread may end a barrier, a
// freeze or a hold during this pass. It then counts until the end of the pass, so that no write
// overtakes an earlier one that was waiting for the same thing.
void WriteScheduler::fill(BatchBuilder& batch) {
  const auto now = Clock::now();
  const Running running = describe_running();
  ++scans_;
  const auto frozen_or_held = [&](TableAccess& access) {
    if (access.freezes > 0 || access.holds > 0) access.blocked_in_scan = scans_;
    return access.blocked_in_scan == scans_;
  };
  const auto taken = [&](const TableAccess& access) {
    return access.in_write_batch || access.skipped_in_scan == scans_;
  };
  std::erase_if(queue_, [&](Job* job) {
    if (batch.full()) return false;
    if (waits_for_barrier(*job, running, batch.small()) || any_table(*job, frozen_or_held))
      return false;
    // This comes second, because a switch may replace a table at any time until its barrier ends.
    if (fail_if_abandoned(*job, now)) return true;
    if (any_table(*job, taken) || duplicate_is_running(*job, batch) || !batch.accepts(*job) ||
        (job->large() && !running.admits_large)) {
      for (const Step& step : job->steps) step.table->access.skipped_in_scan = scans_;
      return false;
    }
    if (job->replayed_version || !answer_duplicate(*job)) batch.add(*job);
    return true;
  });
}

// Takes the refills for the tables of these writes. Without writes, it takes all that can start.
std::vector<Refill> WriteScheduler::take_refills(std::span<Job* const> jobs) {
  std::vector<Refill> taken;
  std::erase_if(refills_, [&](const Refill& refill) {
    const auto writes_to_it = [&](const Job* job) {
      return std::ranges::count(job->steps, refill.table.get(), &Step::table) > 0;
    };
    const bool takes = jobs.empty() ? !refill.table->access.in_write_batch
                                    : std::ranges::any_of(jobs, writes_to_it);
    if (takes) taken.push_back(refill);
    return takes;
  });
  return taken;
}

// A duplicate of a running write has to wait until that write's outcome is known.
bool WriteScheduler::duplicate_is_running(const Job& job, const BatchBuilder& batch) const {
  if (!job.id) return false;
  const auto has_duplicate = [&](std::span<Job* const> jobs) {
    return std::ranges::any_of(
        jobs, [&](const Job* other) { return other->id && other->id->same(*job.id); });
  };
  return has_duplicate(batch.jobs) ||
         std::ranges::any_of(pipelines_, has_duplicate, &WritePipeline::jobs);
}

// Finishes a write whose id is already known, or cannot be decided, and returns whether it did so.
bool WriteScheduler::answer_duplicate(Job& job) try {
  const auto version = job.id ? write_dedup_.find_applied(*job.id) : std::nullopt;
  if (!version) return false;
  job.version = *version;
  tracker_.finish(job);
  return true;
} catch (const Error&) {
  tracker_.fail(job, std::current_exception());
  return true;
}

// Ends a queued job if it may no longer run, and returns whether it did so.
bool WriteScheduler::fail_if_abandoned(Job& job, Clock::time_point now) {
  auto error = reason_not_to_start(job, now);
  if (!error) return false;
  tracker_.fail(job, std::move(error));
  return true;
}

void WriteScheduler::drop_abandoned(Clock::time_point now) {
  for (std::deque<Job*>* queue : {&queue_, &barriers_, &waiting_for_frozen_})
    std::erase_if(*queue, [&](Job* job) { return fail_if_abandoned(*job, now); });
  for (auto& pipeline : pipelines_) pipeline->withdraw_expired(now);
}

void WriteScheduler::wait_until_stopped() {
  for (auto& pipeline : pipelines_) pipeline->wait_until_stopped();
}

void WriteScheduler::fail_all(const std::string& message) {
  for (auto& pipeline : pipelines_) pipeline->fail(message);
  const auto error = std::make_exception_ptr(Unavailable(message));
  for (std::deque<Job*>* queue : {&queue_, &barriers_, &waiting_for_frozen_}) {
    for (Job* job : std::exchange(*queue, {})) tracker_.fail(*job, error);
  }
  refills_.clear();
  refilling_ = false;
}

}  // namespace hotrows
