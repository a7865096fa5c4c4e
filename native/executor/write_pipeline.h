// This file takes a batch of writes through its phases: preparing, growing tables, logging, waiting
// for reads, applying and cleaning up.
#pragma once

#include <utility>

#include "base/background_thread.h"
#include "executor/growth.h"
#include "executor/job_tracker.h"
#include "executor/versions.h"
#include "executor/write_dedup.h"
#include "request/string_keys.h"

namespace hotrows {

// A `WritePipeline` runs one batch of writes at a time, on a stream and a thread of its own. Its
// methods never block. No other pipeline may use the batch's tables meanwhile.
//
// Reads of those tables continue while the batch is prepared, grown and logged. The batch then
// pauses them, and applies once none is running. Reads of other tables are not affected.
class WritePipeline {
 public:
  // A `Batch` is the work that a pipeline is given. The caches are refilled in the same pause in
  // reads as the writes apply in, and there may be no writes.
  struct Batch {
    std::vector<Job*> jobs;
    std::vector<Refill> refills;
  };

  // Growth fails once `stops_growing` is set.
  WritePipeline(Backend& backend, StreamKind kind, JobTracker& tracker, Versions& versions,
                WriteDedup& write_dedup, const std::atomic<bool>& stops_growing);

  bool idle() const { return phase_ == Phase::kIdle; }
  std::span<Job* const> jobs() const { return batch_.jobs; }

  // With `reads_expected`, the kernels are launched on the pipeline's thread, so that the caller
  // stays free to launch reads.
  void start(Batch batch, bool reads_expected);
  // Takes the batch as far as it can go without starting to apply. Returns whether it moved.
  bool advance();
  // Pauses the reads that may not start now, and starts to apply the batch if it is ready and no
  // read of its tables is running. Returns whether it did so. Call this after every pipeline's
  // `advance`, and before any read starts.
  bool pause_reads_and_apply();
  // Stops preparing the writes that are past their deadlines.
  void withdraw_expired(Clock::time_point now);
  // Returns the writes of a batch that failed as a whole. They must be run again one at a time, so
  // that only those that cause the error are rejected.
  std::vector<Job*> take_retries() { return std::exchange(retries_, {}); }

  // After the device has failed, `wait_until_stopped` waits until nothing uses the jobs' memory,
  // and `fail` then ends the jobs.
  void wait_until_stopped();
  void fail(const std::string& message);

 private:
  // `Phase` is the progress of the batch, which skips the phases that it does not need.
  enum class Phase {
    kIdle,
    kLaunching,  // The thread adds new strings and launches the preparation.
    kPreparing,  // The device prepares the writes, without changing any table.
    kGrowing,    // The thread allocates memory for new keys and optimizer state.
    kLogging,    // The thread appends the writes to the log.
    kWaitingForReads,
    kApplying,
    kCleaningUp  // The thread frees leftover memory and erases deleted strings.
  };

  template <class Launch>
  void start_preparing(Launch launch);
  template <class Task>
  void start_task(Phase phase, Task task);
  void grow_tables();
  void finish_growth();
  void log_writes();
  void finish_logging();
  void wait_for_reads();
  void apply();
  void publish();
  void retry_or_fail(bool lacked_memory);
  void pause_reads(TableAccess::Pause pause);
  std::vector<Job*> end_batch();

  JobTracker& tracker_;
  Versions& versions_;
  WriteDedup& write_dedup_;
  const std::atomic<bool>& stops_growing_;
  const bool takes_small_writes_;
  const std::unique_ptr<Stream> stream_;

  Phase phase_ = Phase::kIdle;
  Batch batch_;
  std::vector<Table*> tables_;
  std::vector<Wave> waves_;
  TableGrowth growth_;
  StringChanges string_changes_;
  bool grows_ = false, logged_ = false;
  std::atomic<uint64_t> first_version_{0};  // This is 0 until the batch has its versions.
  // `started_` moves forward by the time that the batch waits, which is not time on the device.
  Clock::time_point started_, waiting_since_;
  std::vector<Job*> retries_;
  std::future<void> task_;
  BackgroundThread thread_{"hotrows-write"};
};

}  // namespace hotrows
