// This file decides which queued writes run next, and on which pipeline.
#pragma once

#include <deque>

#include "executor/write_pipeline.h"

namespace hotrows {

// A `WriteScheduler` holds the queued writes, write barriers and cache refills, and forms them into
// batches. Only the thread that drives the Executor calls it, except where it says so.
//
// One pipeline takes the small writes, which are certain to be quick. The others take large writes
// and those that may grow a table, so that these delay only later writes to their own tables.
// Large writes may not take all of those pipelines.
//
// A write stays in the queue while one of its tables is frozen, or is held by a long read or a
// search, and while it waits for a barrier. There it can still time out or be withdrawn, and other
// writes may overtake it. Apart from that, the writes to a table start in the order in which they
// arrived.
class WriteScheduler {
 public:
  WriteScheduler(Backend& backend, JobTracker& tracker, Versions& versions,
                 WriteDedup& write_dedup);

  void add(Job& job);
  void add_refill(const std::shared_ptr<Table>& table);
  // Returns whether a refill is due or running. Refills are the only work that has no job.
  bool refilling() const { return refilling_; }
  // Returns whether a write to one of the tables arrived before `time`, and is waiting for its
  // turn.
  bool has_earlier_write(std::span<Table* const> tables, Clock::time_point time) const;

  // Advances the running batches, and returns whether any moved.
  bool advance();
  // Starts the batches and the barrier that can start, and returns whether any did.
  bool start_batches(bool reads_expected);
  // Makes `start_batches` examine the queue again, after a table's use by reads has changed.
  void reconsider() { changed_ = true; }
  // Ends the queued jobs that may no longer run, and stops the running ones that have expired.
  void drop_abandoned(Clock::time_point now);
  // Any thread may call these two methods.
  void end_barrier() { barrier_active_ = false; }
  void stop_growing() { stops_growing_ = true; }  // The current and all later growth then fails.

  void wait_until_stopped();
  void fail_all(const std::string& message);

 private:
  class BatchBuilder;
  // `Running` describes the barrier, and the pipelines other than that of the small writes.
  struct Running {
    bool barrier = false;
    // These say whether they have any writes, and any large ones, apart from those to drafts.
    bool slow_writes = false, large_writes = false;
    bool admits_large = true;
  };

  bool start_batch(WritePipeline& pipeline, bool reads_expected);
  bool start_barrier();
  bool finish_waits_for_frozen();
  void queue_retries(WritePipeline& pipeline);
  void fill(BatchBuilder& batch);
  Running describe_running() const;
  bool waits_for_barrier(const Job& job, const Running& running, bool small) const;
  std::vector<Refill> take_refills(std::span<Job* const> jobs);
  bool fail_if_abandoned(Job& job, Clock::time_point now);
  bool answer_duplicate(Job& job);
  bool duplicate_is_running(const Job& job, const BatchBuilder& batch) const;

  JobTracker& tracker_;
  WriteDedup& write_dedup_;
  Versions& versions_;
  std::atomic<bool> stops_growing_{false};  // The pipelines refer to this, so it outlives them.
  std::array<std::unique_ptr<WritePipeline>, 6> pipelines_;  // The first takes the small writes.
  std::deque<Job*> queue_, barriers_, waiting_for_frozen_;
  std::vector<Refill> refills_;
  uint64_t scans_ = 0;    // This counts the passes over the queue.
  bool changed_ = false;  // This is set if a pass might find something new to start.
  std::atomic<bool> barrier_active_{false}, refilling_{false};
};

}  // namespace hotrows
