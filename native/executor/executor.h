// This file declares the Executor, which takes jobs from any thread and drives their schedulers.
#pragma once

#include <functional>
#include <thread>

#include "executor/read_scheduler.h"
#include "request/catalog.h"

namespace hotrows {

// The `Executor` runs jobs in batches on a backend's streams. It is a state machine that never
// blocks, and one thread drives it at a time. That is the Executor's own thread or, if that thread
// is idle, the submitting thread, because waking another thread takes longer than a small job.
//
// The `ReadScheduler` and the `WriteScheduler` keep the reads and writes of each table from
// overlapping. A read therefore sees a single version, which includes every write that was
// acknowledged before the read was submitted. Jobs on different tables do not wait for each other.
class Executor {
 public:
  // A `TableLease` records that a search is using a table. `switch_tables` waits for leases, so the
  // holder must release one soon after its table is retired.
  using TableLease = std::unique_ptr<const Table, std::function<void(const Table*)>>;

  Executor(Backend& backend, WriteDedup& write_dedup, WriteLog& log);
  // All jobs must be done before the Executor is destroyed.
  ~Executor();

  // Queues the jobs. If no other thread is driving the Executor, the caller drives it until the
  // jobs are done or `time_budget` has passed.
  void submit(std::span<Job* const> jobs, Clock::duration time_budget);
  // Advances the state machine once, unless another thread is driving it.
  void step();
  // Asks a job to stop. It soon fails with Timeout, unless it is a write that has its version.
  void withdraw(Job& job);
  // These three methods are those of `JobTracker`.
  bool wait(Job& job, std::optional<Clock::duration> time = {}) { return tracker_.wait(job, time); }
  bool watch(Job& job, int event_fd) { return tracker_.watch(job, event_fd); }
  int make_event_fd() { return tracker_.make_event_fd(); }

  // Lets writes continue after a job of kind kWriteBarrier.
  void end_write_barrier();
  // Fails the writes that need a table to grow, from now on, so that none delays a shutdown.
  void stop_growing() { writes_.stop_growing(); }
  // Lets writes to a searched table continue. The search's job must be done.
  void end_search(Job& job);
  // Looks up the request's tables as `Catalog::find` does, and appends a lease for each to
  // `leases`.
  std::vector<std::shared_ptr<Table>> lease_tables(const Catalog& catalog, const Request& request,
                                                   std::vector<TableLease>& leases);
  // Replaces tables atomically. Jobs that were validated against an old table and have not started
  // fail with Stale. A `version` above the current one requires an active write barrier. The call
  // returns once all leases on the old tables have ended, so that the caller can free them.
  void switch_tables(Catalog& catalog, TableChanges& changes, uint64_t version);

  uint64_t version() const { return versions_.visible(); }
  size_t queued() const { return tracker_.unfinished(); }
  ExecutorStats stats(JobKind kind) const { return tracker_.stats(kind); }
  // Returns the cause of the device's failure, if it has failed.
  std::optional<std::string> failure() const;

 private:
  void run();
  void drive(std::unique_lock<std::mutex>& lock, std::span<Job* const> jobs,
             Clock::time_point until);
  bool busy() const { return tracker_.unfinished() || writes_.refilling(); }
  // Advances every batch as far as it can go without waiting. Returns whether any made progress.
  bool advance();
  void schedule_submitted();
  void request_review();
  void fail_device(const std::string& cause);

  JobTracker tracker_;
  Versions versions_;

  // Only the thread that is driving the Executor uses these fields.
  WriteScheduler writes_;
  ReadScheduler reads_;
  std::vector<Job*> arrivals_;
  Clock::time_point last_review_;

  mutable std::mutex mutex_;
  std::condition_variable work_available_, lease_ended_;
  std::vector<Job*> submitted_;
  // These flags are also read without the mutex, so that a spinning thread does not contend for it.
  std::atomic<bool> driven_{false}, has_submitted_{false}, review_requested_{false};
  bool stopping_ = false;
  // These pointers are only compared, because a table may be freed before its lease ends.
  std::vector<const Table*> leased_;
  std::optional<std::string> failure_;
  std::thread thread_;
};

}  // namespace hotrows
