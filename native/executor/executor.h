// This file declares the Executor. executor.cpp has its queues and reads, and executor_writes.cpp
// has the phases of a write.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "base/background_thread.h"
#include "base/file_descriptor.h"
#include "base/stats.h"
#include "executor/growth.h"
#include "executor/write_dedup.h"
#include "executor/write_log.h"
#include "request/catalog.h"
#include "request/string_keys.h"

namespace hotrows {

// The `Executor` runs jobs in batches on a backend's streams, and keeps reads and writes from
// overlapping. It is a state machine that never blocks, and one thread drives it at a time. That is
// the Executor's own thread or, if that thread is idle, the submitting thread, because waking
// another thread takes longer than a small job.
//
// Reads continue while a write is prepared, its tables grow and it is logged. The write applies
// once no read is running, and no read starts until it has finished. A read therefore sees a single
// version, which includes every write that was acknowledged before the read was submitted. Caches
// are refilled during the same pause in reads, or in a separate pause if there is no write.
//
// While a search runs, writes stay in the queue, where they can still time out or be
// withdrawn. Writes to drafts and cache refills continue, because they change nothing that a search
// reads. Searches and batches of writes alternate, so neither starves the other.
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
  void wait(Job& job);
  // Cancels a job, which fails with Timeout, if it is still queued or is a write that has been
  // neither logged nor applied. Any other job runs to its end.
  void withdraw(Job& job);
  // Returns a new eventfd, which stays open as long as the Executor might write to it.
  int make_event_fd();
  // Arranges for `event_fd` to be signalled when the job is done. Returns false if it is already
  // done.
  bool watch(Job& job, int event_fd);
  // Lets writes continue after a job of kind kWriteBarrier.
  void end_write_barrier();
  // Lets writes continue after a search. It does nothing if the search's job never started.
  void end_search(Job& job);
  // Looks up the request's tables as `Catalog::find` does, and appends a lease for each to
  // `leases`.
  std::vector<std::shared_ptr<Table>> lease_tables(const Catalog& catalog, const Request& request,
                                                   std::vector<TableLease>& leases);
  // Replaces tables atomically. Jobs that were validated against an old table and are still queued
  // fail with Stale. A `version` above the current one requires an active write barrier. The call
  // returns once all leases on the old tables have ended, so that the caller can free them.
  void switch_tables(Catalog& catalog, TableChanges& changes, uint64_t version);

  uint64_t version() const { return version_; }
  size_t queued() const { return unfinished_; }
  ExecutorStats stats(JobKind kind) const;
  // Returns the cause of the device's failure, if it has failed.
  std::optional<std::string> failure() const;

 private:
  // A `Batch` is a stream and the jobs that are running on it.
  struct Batch {
    std::unique_ptr<Stream> stream;
    std::vector<Job*> jobs;
    Clock::time_point started;
  };
  // `Phase` is the progress of the current batch of writes, which skips phases that it does not
  // need.
  enum class Phase {
    kIdle,
    kLaunching,  // The log thread adds new strings and launches the preparation.
    kPreparing,  // The device prepares the writes, without changing any table.
    kGrowing,    // The growth thread allocates memory for new keys and optimizer state.
    kLogging,    // The log thread appends the writes to the log.
    kWaitingForReads,
    kApplying,
    kCleaningUp  // The growth thread frees leftover memory and erases deleted strings.
  };
  using Queue = std::deque<Job*>;
  static constexpr size_t kMaxBatchJobs = 256;

  static std::exception_ptr timed_out();
  void run();
  void drive(std::unique_lock<std::mutex>& lock, std::span<Job* const> jobs,
             Clock::time_point until);
  bool busy() const { return unfinished_ || refills_due_; }
  // Advances every batch as far as it can go without waiting. Returns whether any made progress.
  bool advance();
  bool finish_reads();
  bool advance_writes();
  bool launch_reads();
  bool prepare_writes();
  template <class Launch>
  void start_preparing(Launch launch);
  // Runs a task for the batch of writes on a background thread. If the task throws an Error, the
  // strings that the batch added to dictionaries are removed again.
  template <class Task>
  void start_task(BackgroundThread& thread, Task task);
  void grow_tables();
  void finish_growth();
  void log_writes();
  void finish_logging();
  void assign_versions();
  void wait_for_reads();
  void apply_writes();
  void publish_writes();
  void requeue_or_fail_writes(std::exception_ptr error);
  void count_reads(const Job& job);
  void end_refills();
  bool reads_may_start() const;
  bool searches_may_start() const;
  void finish_batch(Batch& batch, ExecutorStats& stats);
  void fail_device(const std::string& cause);

  // The caller of these methods must hold `mutex_`.
  void fill_write_batch(bool only_drafts);
  bool answer_duplicate(Job& job);
  void add_to_batch(Batch& batch, Job* job, ExecutorStats& stats);
  void drop_expired(Queue& queue);
  bool fail_if_stale(Job& job);
  void finish(Job& job);
  void fail(Job& job, std::exception_ptr error);

  // Only the thread that is driving the Executor uses these fields, apart from the atomic ones.
  std::array<Batch, 3> reads_;
  Batch write_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point waiting_since_, last_read_;
  // This is set while a queued write is waiting for a search to end.
  bool write_waits_for_search_ = false;
  // This is when the write queue was last examined during a search.
  Clock::time_point write_queue_polled_;
  std::vector<Wave> waves_;
  TableGrowth growth_;
  StringChanges string_changes_;
  bool grows_ = false, logged_ = false;
  std::future<void> task_;
  std::vector<Refill> refills_;
  std::atomic<bool> refills_due_{false};
  // This many writes are still to be run one at a time, because their batch failed as a whole.
  size_t unbatched_writes_ = 0;
  std::atomic<uint64_t> version_{0};
  std::atomic<size_t> running_searches_{0};  // Any thread may end a search.

  mutable std::mutex mutex_;
  std::condition_variable work_available_, job_finished_, lease_ended_;
  Queue read_queue_, write_queue_;
  std::atomic<size_t> unfinished_{0};
  // These flags are also read without the mutex, so that a spinning thread does not contend for it.
  std::atomic<bool> driven_{false}, reads_queued_{false}, writes_queued_{false};
  bool barrier_active_ = false, stopping_ = false;
  std::vector<FileDescriptor> event_fds_;
  // These pointers are only compared, because a table may be freed before its lease ends.
  std::vector<const Table*> leased_;
  std::exception_ptr device_error_;
  std::optional<std::string> failure_;
  ExecutorStats read_stats_, write_stats_;

  WriteDedup& write_dedup_;
  WriteLog& log_;
  BackgroundThread growth_thread_{"hotrows-grow"}, log_thread_{"hotrows-write"};
  std::thread thread_;
};

}  // namespace hotrows
