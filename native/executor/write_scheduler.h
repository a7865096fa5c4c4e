// This file decides which queued writes run next, and on which pipeline.
#pragma once

#include <deque>

#include "executor/write_pipeline.h"

namespace hotrows {

// A `WriteScheduler` holds the queued writes, write barriers and cache refills, and forms them into
// batches. Only the thread that drives the Executor calls it, except for `end_barrier`.
//
// One pipeline takes the small writes, which are certain to be quick. The others take large writes
// and those that may grow a table, so that these delay only later writes to their own tables.
//
// A write stays in the queue while one of its tables is frozen, or is held by a long read or a
// search. There it can still time out or be withdrawn, and other writes overtake it. Apart from
// that, the writes to a table start in the order in which they arrived.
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
  void end_barrier() { barrier_active_ = false; }

  void wait_until_stopped();
  void fail_all(const std::string& message);

 private:
  class BatchBuilder;

  bool start_small_writes(bool reads_expected);
  bool start_large_writes(bool reads_expected);
  bool start_barrier();
  bool finish_waits_for_frozen();
  void start(WritePipeline& pipeline, WritePipeline::Batch batch, bool reads_expected);
  void queue_retries(WritePipeline& pipeline);
  void fill(BatchBuilder& batch, std::optional<Clock::time_point> arrived_before);
  std::vector<Refill> take_refills(std::span<Job* const> jobs);
  bool answer_duplicate(Job& job);
  bool duplicate_is_running(const Job& job, const BatchBuilder& batch) const;
  std::optional<Clock::time_point> barrier_time() const;

  JobTracker& tracker_;
  WriteDedup& write_dedup_;
  Versions& versions_;
  std::array<std::unique_ptr<WritePipeline>, 4> pipelines_;  // The first takes the small writes.
  std::deque<Job*> queue_, barriers_, waiting_for_frozen_;
  std::vector<Refill> refills_;
  uint64_t scans_ = 0;    // This counts the passes over the queue.
  bool changed_ = false;  // This is set if a pass might find something new to start.
  std::atomic<bool> barrier_active_{false}, refilling_{false};
};

}  // namespace hotrows
