// Batches jobs over a backend's streams, and keeps reads and writes apart.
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

// A state machine that never blocks, driven by one thread at a time. That is the Executor's own
// thread or, while that one is idle, the thread that submits: waking another would take longer than
// a small job does.
//
// A write is prepared, its tables grow, and it is logged, while reads run. It applies once none is
// in flight, and none starts until it has finished; so a read sees one version, and every write
// acknowledged before it was submitted. Caches are refilled in the same pause, or in one of their
// own.
//
// While a search pins the version, writes stay in the queue, where they can still time out or be
// withdrawn. Drafts and refills go on, as they change nothing that a search reads. Searches and
// batches of writes take turns, so neither starves the other.
class Executor {
 public:
  // Says that a search has a table. It must be ended soon after that table is retired.
  using TableLease = std::unique_ptr<const Table, std::function<void(const Table*)>>;

  Executor(Backend& backend, WriteDedup& write_dedup, WriteLog& log);
  // Every job must be done.
  ~Executor();

  // Queues the jobs, and works on them for up to `time_budget` if no other thread is at it.
  void submit(std::span<Job* const> jobs, Clock::duration time_budget);
  // Moves what is queued on once, if no other thread is at it.
  void step();
  void wait(Job& job);
  // Fails a job with Timeout if it is still queued, or is a write that is neither logged nor
  // applied.
  void withdraw(Job& job);
  // Returns a new eventfd, which stays open as long as the Executor might write to it.
  int make_event_fd();
  // Asks that the bell become readable when the job is done. False if it already is.
  bool watch(Job& job, int event_fd);
  // Ends the hold that a job of kind kWriteBarrier began.
  void end_write_barrier();
  // Ends the pin of a job that is done, if it has one.
  void unpin(Job& job);
  // As the catalog's `find`, and adds a loan for each table.
  std::vector<std::shared_ptr<Table>> lease_tables(const Catalog& catalog, const Request& request,
                                                   std::vector<TableLease>& leases);
  // Switches tables at one moment for all jobs: those checked before it, and still queued, fail as
  // Stale. A `version` above the present one needs writes held back. Returns once the old tables'
  // loans have ended, so that the caller can free their memory.
  void switch_tables(Catalog& catalog, TableChanges& changes, uint64_t version);

  uint64_t version() const { return version_; }
  size_t queued() const { return unfinished_; }
  ExecutorStats stats(JobKind kind) const;
  // Why the device broke down, if it has.
  std::optional<std::string> failure() const;

 private:
  struct Batch {
    std::unique_ptr<Stream> stream;
    std::vector<Job*> jobs;
    Clock::time_point started;
  };
  enum class Phase {
    kIdle,
    kLaunching,
    kPreparing,
    kGrowing,
    kLogging,
    kWaitingForReads,
    kApplying,
    kCleaningUp
  };
  using Queue = std::deque<Job*>;
  static constexpr size_t kMaxBatchJobs = 256;

  static std::exception_ptr timed_out();
  void run();
  void drive(std::unique_lock<std::mutex>& lock, std::span<Job* const> jobs,
             Clock::time_point until);
  bool busy() const { return unfinished_ || refills_due_; }
  // Moves every batch as far as it can go now. Returns whether any moved.
  bool advance();
  bool finish_reads();
  bool advance_writes();
  bool launch_reads();
  bool prepare_writes();
  template <class Launch>
  void start_preparing(Launch launch);
  // Starts a chore for the batch of writes. If the chore refuses, the new strings are taken back.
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

  // These need `mutex_`.
  void fill_write_batch(bool only_drafts);
  bool answer_duplicate(Job& job);
  void add_to_batch(Batch& batch, Job* job, ExecutorStats& stats);
  void drop_expired(Queue& queue);
  bool fail_if_stale(Job& job);
  void finish(Job& job);
  void fail(Job& job, std::exception_ptr error);

  // The driver's alone.
  std::array<Batch, 3> reads_;
  Batch write_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point waiting_since_, last_read_;
  bool write_waits_for_pin_ =
      false;  // Whether a write has had to wait for a pin, and is still queued.
  Clock::time_point write_queue_polled_;  // When the queue was last looked at during a pin.
  std::vector<Wave> waves_;
  TableGrowth growth_;
  StringChanges string_changes_;
  bool grows_ = false, logged_ = false;
  std::future<void> task_;
  std::vector<Refill> refills_;
  std::atomic<bool> refills_due_{false};
  size_t unbatched_writes_ = 0;  // How many writes to take singly, as their batch did not fit.
  std::atomic<uint64_t> version_{0};
  std::atomic<size_t> pins_{0};  // Any thread may end one.

  mutable std::mutex mutex_;
  std::condition_variable work_available_, job_finished_, lease_ended_;
  Queue read_queue_, write_queue_;
  std::atomic<size_t> unfinished_{0};
  // These are also read without the mutex, so that a thread that spins does not keep taking it.
  std::atomic<bool> driven_{false}, reads_queued_{false}, writes_queued_{false};
  bool barrier_active_ = false, stopping_ = false;
  std::vector<FileDescriptor> event_fds_;
  std::vector<const Table*> leased_;  // Only to compare: a table may be freed before its loan ends.
  std::exception_ptr device_error_;
  std::optional<std::string> failure_;
  ExecutorStats read_stats_, write_stats_;

  WriteDedup& write_dedup_;
  WriteLog& log_;
  BackgroundThread growth_thread_{"hotrows-grow"}, log_thread_{"hotrows-write"};
  std::thread thread_;
};

}  // namespace hotrows
