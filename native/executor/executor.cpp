#include "executor/executor.h"

#include <pthread.h>

#include <utility>

#include "base/errors.h"

namespace hotrows {
namespace {

using namespace std::chrono_literals;

// The Executor's thread spins for kSpinTime after any progress, and then sleeps between polls.
constexpr auto kSpinTime = 500us;
constexpr auto kPollInterval = 50us;
// Deadlines pass and tables thaw without notice, so all queued jobs are reviewed at this interval.
// It is longer if there are many, so that the reviews never take much of the time.
constexpr auto kReviewInterval = 200us, kReviewIntervalPerJob = 20us;
// If a read started this recently, more reads are likely to arrive during a write.
constexpr auto kRecentRead = 2ms;

}  // namespace

Executor::Executor(Backend& backend, WriteDedup& write_dedup, WriteLog& log)
    : versions_(log),
      writes_(backend, tracker_, versions_, write_dedup),
      reads_(backend, tracker_, versions_, writes_) {
  make_adaptive(mutex_);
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
    tracker_.add(*job, now);
    if (job->duplicate_of) {
      job->version = *job->duplicate_of;
      tracker_.finish(*job);
    } else if (failure_) {
      tracker_.fail(*job, std::make_exception_ptr(Unavailable(device_failed(*failure_))));
    } else {
      submitted_.push_back(job);
      has_submitted_ = true;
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

void Executor::withdraw(Job& job) {
  job.withdrawn = true;
  request_review();
}

void Executor::end_write_barrier() {
  writes_.end_barrier();
  request_review();
}

void Executor::end_search(Job& job) {
  if (!std::exchange(job.holds_searched, false)) return;
  --job.searched->access.holds;
  request_review();
}

void Executor::request_review() {
  review_requested_ = true;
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
  // The lock keeps a job that has found a new table from being submitted at the old version.
  std::unique_lock lock(mutex_);
  catalog.exchange(changes);
  versions_.publish(version);
  request_review();
  const auto leased = [&](const auto& old) {
    return std::ranges::count(leased_, old.second.get()) > 0;
  };
  lease_ended_.wait(lock, [&] { return std::ranges::none_of(changes, leased); });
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
    if (stopping_ && !busy()) return;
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
    if (busy() && !has_submitted_) work_available_.wait_for(lock, kPollInterval);
  }
}

bool Executor::advance() try {
  if (has_submitted_) schedule_submitted();
  const auto now = Clock::now();
  if (review_requested_ ||
      now - last_review_ > kReviewInterval + kReviewIntervalPerJob * queued()) {
    review_requested_ = false;
    last_review_ = now;
    reads_.drop_abandoned(now);
    writes_.drop_abandoned(now);
    reads_.reconsider();
    writes_.reconsider();
  }
  const bool reads_finished = reads_.finish_batches();
  const bool writes_moved = writes_.advance();
  if (writes_moved) reads_.reconsider();
  // Reads start before the next writes do, so that a series of writes cannot starve them.
  const bool reads_started = reads_.start_batches();
  const bool writes_started = writes_.start_batches(now - reads_.last_start() < kRecentRead);
  if (writes_started) reads_.reconsider();
  return reads_finished || writes_moved || reads_started || writes_started;
} catch (const std::exception& error) {
  fail_device(error.what());
  return true;
}

void Executor::schedule_submitted() {
  {
    std::lock_guard lock(mutex_);
    arrivals_.swap(submitted_);
    has_submitted_ = false;
  }
  for (Job* job : arrivals_) job->kind == JobKind::kRead ? reads_.add(*job) : writes_.add(*job);
  arrivals_.clear();
}

void Executor::fail_device(const std::string& cause) {
  // Running batches may still use their jobs' memory, so the jobs are failed only after they stop.
  writes_.wait_until_stopped();
  reads_.wait_until_stopped();
  {
    std::lock_guard lock(mutex_);
    failure_ = cause;
  }
  schedule_submitted();
  writes_.fail_all(device_failed(cause));
  reads_.fail_all(std::make_exception_ptr(Unavailable(device_failed(cause))));
}

}  // namespace hotrows
