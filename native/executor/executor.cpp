#include "executor/executor.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <utility>

#include "base/errors.h"

namespace hotrows {
namespace {

using namespace std::chrono_literals;

// This limits the work in a batch of reads, in bytes. A batch ends only when its slowest job does,
// so a larger job runs alone.
constexpr size_t kReadBatchWork = size_t{8} << 20;
// Once a read has run this long, small reads may overtake a write that is waiting for it.
constexpr auto kLongRead = 500us;
// The Executor's thread spins for kSpinTime after any progress, and then sleeps between polls.
constexpr auto kSpinTime = 500us;
constexpr auto kPollInterval = 50us;

}  // namespace

std::exception_ptr Executor::timed_out() {
  return std::make_exception_ptr(
      Timeout("the request was still queued at its deadline, and did not run; allow a longer "
              "timeout, or send the server less"));
}

Executor::Executor(Backend& backend, WriteDedup& write_dedup, WriteLog& log)
    : write_dedup_(write_dedup), log_(log) {
#ifdef PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP
  // The mutex is held only briefly, and sleeping on it would take longer than a small read does.
  *mutex_.native_handle() = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
#endif
  for (Batch& batch : reads_) batch.stream = backend.make_stream(/*writes=*/false);
  write_.stream = backend.make_stream(/*writes=*/true);
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "hotrows-exec");
}

Executor::~Executor() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_available_.notify_one();
  thread_.join();
}

void Executor::submit(std::span<Job* const> jobs, Clock::duration time_budget) {
  const auto now = Clock::now();
  std::unique_lock lock(mutex_);
  for (Job* job : jobs) {
    job->times.submitted = now;
    ++unfinished_;
    if (job->duplicate_of) {
      job->version = *job->duplicate_of;
      finish(*job);
    } else if (device_error_) {
      fail(*job, device_error_);
    } else if (!fail_if_stale(*job)) {
      (job->kind == JobKind::kRead ? read_queue_ : write_queue_).push_back(job);
      (job->kind == JobKind::kRead ? reads_queued_ : writes_queued_) = true;
    }
  }
  drive(lock, jobs, now + time_budget);
}

void Executor::step() {
  if (driven_) return;
  std::unique_lock lock(mutex_);
  drive(lock, {}, {});
}

void Executor::drive(std::unique_lock<std::mutex>& lock, std::span<Job* const> jobs,
                     Clock::time_point until) {
  if (driven_) return;
  driven_ = true;
  lock.unlock();
  const auto done = [](const Job* job) { return job->done.load(); };
  do {
    advance();
  } while (!std::ranges::all_of(jobs, done) && Clock::now() < until);
  lock.lock();
  driven_ = false;
  if (busy()) work_available_.notify_one();
}

void Executor::wait(Job& job) {
  const auto done = [&] { return job.done.load(); };
  if (done()) return;
  // This needs no timeout, because the driving thread fails queued jobs at their deadlines.
  std::unique_lock lock(mutex_);
  job_finished_.wait(lock, done);
}

void Executor::withdraw(Job& job) {
  job.withdrawn = true;
  std::lock_guard lock(mutex_);
  if (std::erase(read_queue_, &job) || std::erase(write_queue_, &job)) fail(job, timed_out());
}

int Executor::make_event_fd() {
  std::lock_guard lock(mutex_);
  return event_fds_.emplace_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd").get();
}

bool Executor::watch(Job& job, int event_fd) {
  std::lock_guard lock(mutex_);
  job.event_fd = event_fd;
  return !job.done;
}

void Executor::end_write_barrier() {
  std::lock_guard lock(mutex_);
  barrier_active_ = false;
  work_available_.notify_one();
}

void Executor::end_search(Job& job) {
  if (!std::exchange(job.search_running, false)) return;
  --running_searches_;
  // The lock is not held, so the thread may miss this notification. It then wakes at its next poll.
  if (busy()) work_available_.notify_one();
}

std::vector<std::shared_ptr<Table>> Executor::lease_tables(const Catalog& catalog,
                                                           const Request& request,
                                                           std::vector<TableLease>& leases) {
  const auto end_lease = [this](const Table* table) {
    std::lock_guard lock(mutex_);
    leased_.erase(std::ranges::find(leased_, table));
    lease_ended_.notify_all();
  };
  leases.reserve(leases.size() + request.ops.size());
  std::lock_guard lock(mutex_);
  auto tables = catalog.find(request);
  for (const auto& table : tables) {
    leased_.push_back(table.get());
    leases.emplace_back(table.get(), end_lease);
  }
  return tables;
}

void Executor::switch_tables(Catalog& catalog, TableChanges& changes, uint64_t version) {
  std::unique_lock lock(mutex_);
  catalog.exchange(changes);
  if (version > version_) version_ = version;
  for (Queue* queue : {&read_queue_, &write_queue_}) {
    std::erase_if(*queue, [&](Job* job) { return fail_if_stale(*job); });
  }
  const auto leased = [&](const auto& old) {
    return std::ranges::count(leased_, old.second.get()) > 0;
  };
  lease_ended_.wait(lock, [&] { return std::ranges::none_of(changes, leased); });
}

ExecutorStats Executor::stats(JobKind kind) const {
  std::lock_guard lock(mutex_);
  return kind == JobKind::kRead ? read_stats_ : write_stats_;
}

std::optional<std::string> Executor::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

void Executor::run() {
  std::unique_lock lock(mutex_);
  auto moved = Clock::now();
  while (true) {
    if (!busy() || driven_) {
      work_available_.wait(lock, [&] { return stopping_ || (busy() && !driven_); });
      moved = Clock::now();
    }
    if (stopping_ && !refills_due_) return;
    driven_ = true;
    lock.unlock();
    do {
      if (advance()) {
        moved = Clock::now();
      } else {
        // With few cores, the thread that does the work may be waiting for this core.
        std::this_thread::yield();
      }
    } while (busy() && Clock::now() - moved < kSpinTime);
    lock.lock();
    driven_ = false;
    drop_expired(read_queue_);
    drop_expired(write_queue_);
    if (busy()) work_available_.wait_for(lock, kPollInterval);
  }
}

bool Executor::advance() {
  try {
    bool moved = finish_reads();
    moved |= advance_writes();
    // Reads are launched before the next write is prepared, so a series of writes cannot starve
    // them.
    moved |= launch_reads();
    moved |= prepare_writes();
    return moved;
  } catch (const std::exception& error) {
    fail_device(error.what());
    return true;
  }
}

bool Executor::finish_reads() {
  bool moved = false;
  for (Batch& batch : reads_) {
    if (batch.jobs.empty() || !batch.stream->done()) continue;
    for (Job* job : batch.jobs) count_reads(*job);
    finish_batch(batch, read_stats_);
    moved = true;
  }
  return moved;
}

// Adds a read's counters to its tables, and schedules a refill for each cache that needs one.
void Executor::count_reads(const Job& job) {
  for (const Op& op : job.ops) {
    if (op.block_counters.empty() || !op.table->count_read(op.total_counters())) continue;
    if (std::ranges::find(refills_, op.table, &Refill::table) != refills_.end()) continue;
    refills_.push_back({op.table});
    refills_due_ = true;
  }
}

void Executor::end_refills() {
  if (refills_.empty()) return;
  // A refill may hold the last reference to a dropped table, so it is released on another thread.
  growth_thread_.run([released = std::exchange(refills_, {})]() mutable { released.clear(); });
  refills_due_ = false;
}

bool Executor::reads_may_start() const {
  if (phase_ != Phase::kWaitingForReads) return phase_ != Phase::kApplying;
  // While a write waits, new reads may start only beside a long read that began before the wait.
  // Later reads do not extend this, so the write cannot be starved.
  const auto latest = std::min(waiting_since_, Clock::now() - kLongRead);
  return std::ranges::any_of(
      reads_, [&](const Batch& batch) { return !batch.jobs.empty() && batch.started < latest; });
}

// A search starts only between batches of writes. A batch that has left the queue may already be
// logged and then cannot time out, so it must never have to wait for a search.
bool Executor::searches_may_start() const {
  return !write_waits_for_search_ && (phase_ == Phase::kIdle || phase_ == Phase::kCleaningUp);
}

bool Executor::launch_reads() {
  if (!reads_queued_ || !reads_may_start()) return false;
  bool moved = false;
  for (Batch& batch : reads_) {
    if (!batch.jobs.empty()) continue;
    {
      std::lock_guard lock(mutex_);
      drop_expired(read_queue_);
      reads_queued_ = !read_queue_.empty();
      if (read_queue_.empty()) break;
      // The first stream is reserved for small reads, so that large reads cannot block them. A
      // large read may not overtake a waiting write either, because small reads would then wait for
      // both.
      const bool takes_large = &batch != &reads_[0] && phase_ != Phase::kWaitingForReads;
      size_t work = 0;
      for (auto at = read_queue_.begin(); at != read_queue_.end();) {
        if (batch.jobs.size() == kMaxBatchJobs) break;
        Job& job = **at;
        const bool fits = work + job.work <= kReadBatchWork || (takes_large && batch.jobs.empty());
        if (!fits || (job.searched && !searches_may_start())) {
          ++at;
          continue;
        }
        work += job.work;
        job.version = version_;
        job.search_running = job.searched != nullptr;
        running_searches_ += job.search_running;
        add_to_batch(batch, &job, read_stats_);
        at = read_queue_.erase(at);
      }
    }
    if (batch.jobs.empty()) continue;
    last_read_ = batch.started;
    for (Job* job : batch.jobs) {
      for (Op& op : job->ops) {
        if (op.strings) refresh_string_keys(op);
      }
    }
    batch.stream->read(batch.jobs);
    moved = true;
  }
  return moved;
}

void Executor::add_to_batch(Batch& batch, Job* job, ExecutorStats& stats) {
  if (batch.jobs.empty()) batch.started = Clock::now();
  batch.jobs.push_back(job);
  job->times.started = batch.started;
  stats.queue_seconds.observe(to_seconds(batch.started - job->times.submitted));
}

void Executor::finish_batch(Batch& batch, ExecutorStats& stats) {
  std::lock_guard lock(mutex_);
  stats.batch_requests.observe(batch.jobs.size());
  // This uses the host's clock, because CUDA events would cost a small read more than its kernel.
  stats.device_seconds.observe(to_seconds(Clock::now() - batch.started));
  for (Job* job : batch.jobs) {
    if (!job->failed()) {
      for (const Op& op : job->ops) op.table->count_rows(op.kind, op.selection.count);
    }
    finish(*job);
  }
  batch.jobs.clear();
}

void Executor::fail_device(const std::string& cause) {
  const std::string message = device_failed(cause);
  // Running batches may still use their jobs' memory, so the jobs are failed only after they stop.
  const auto wait_until_idle = [](Batch& batch) {
    try {
      while (!batch.stream->done()) std::this_thread::sleep_for(kPollInterval);
    } catch (const std::exception&) {  // A stream that throws runs nothing more.
    }
  };
  if (task_.valid()) std::exchange(task_, {}).wait();
  std::ranges::for_each(reads_, wait_until_idle);
  wait_until_idle(write_);
  end_refills();
  std::lock_guard lock(mutex_);
  device_error_ = std::make_exception_ptr(Unavailable(message));
  failure_ = cause;
  const auto fail_all = [&](auto& jobs, const std::exception_ptr& error) {
    for (Job* job : jobs) fail(*job, error);
    jobs.clear();
  };
  fail_all(write_.jobs, logged_ || phase_ >= Phase::kApplying
                            ? std::make_exception_ptr(OutcomeUnknown(message))
                            : device_error_);
  phase_ = Phase::kIdle;
  for (Batch& batch : reads_) fail_all(batch.jobs, device_error_);
  fail_all(read_queue_, device_error_);
  fail_all(write_queue_, device_error_);
}

void Executor::drop_expired(Queue& queue) {
  if (queue.empty()) return;
  const auto now = Clock::now();
  std::erase_if(queue, [&](Job* job) {
    if (job->deadline > now) return false;
    fail(*job, timed_out());
    return true;
  });
}

bool Executor::fail_if_stale(Job& job) {
  if (!job.stale()) return false;
  fail(job, std::make_exception_ptr(Stale()));
  return true;
}

void Executor::fail(Job& job, std::exception_ptr error) {
  job.error = std::move(error);
  finish(job);
}

void Executor::finish(Job& job) {
  const int event_fd = job.event_fd;
  job.times.finished = Clock::now();
  --unfinished_;
  job.done = true;  // The job's owner may destroy it from here on.
  job_finished_.notify_all();
  if (event_fd >= 0) eventfd_write(event_fd, 1);
}

}  // namespace hotrows
