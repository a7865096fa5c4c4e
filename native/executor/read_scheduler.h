// This file decides which queued reads run next, and runs them on the backend's streams.
#pragma once

#include <deque>

#include "executor/write_scheduler.h"

namespace hotrows {

// A `ReadScheduler` holds the queued reads and the batches that are running. Only the thread that
// drives the Executor calls it.
//
// Small reads run in batches, on streams that have priority on the device. A large read runs alone
// on one of the other streams. If it is long, it runs one slice at a time, and goes to the back of
// the queue after each.
//
// A long read holds its tables from before its first slice until after its last, which keeps writes
// to them in the queue. The job of a search holds the searched table in the same way. Holds and
// writes on a table take turns in the order in which they arrived, so neither starves the other.
class ReadScheduler {
 public:
  ReadScheduler(Backend& backend, JobTracker& tracker, const Versions& versions,
                WriteScheduler& writes);

  void add(Job& job);
  // Each of these two methods returns whether it did anything.
  bool finish_batches();
  bool start_batches();
  // Ends the queued jobs that may no longer run, and stops the running ones that have expired.
  void drop_abandoned(Clock::time_point now);
  // Makes `start_batches` try again to hold tables, after the queue of writes has changed.
  void reconsider() { changed_ = true; }
  Clock::time_point last_start() const { return last_start_; }

  void wait_until_stopped();
  void fail_all(const std::exception_ptr& error);

 private:
  // A `Batch` is a stream and what is running on it.
  struct Batch {
    std::unique_ptr<Stream> stream;
    std::vector<Job*> jobs;
    std::vector<ReadPart> parts;
    std::future<void> launching;  // This is valid while `thread_` launches the batch.
  };
  using Queue = std::deque<Job*>;

  void take_holds();
  bool may_hold(const Job& job) const;
  void enqueue(Job& job);
  bool start_batch(Batch& batch, Queue& queue);
  void finish_batch(Batch& batch);
  void release(Job& job);
  void fail(Job& job, std::exception_ptr error);
  bool fail_if_abandoned(Job& job, Clock::time_point now);

  JobTracker& tracker_;
  const Versions& versions_;
  WriteScheduler& writes_;
  const DeviceCosts costs_;
  std::array<Batch, 5> batches_;  // The first kSmallStreams of these take the small reads.
  // A job that needs holds waits in `without_holds_` for earlier writes to start, and then in
  // `with_holds_` for them to finish. It then joins the other reads in one of the last two queues.
  Queue without_holds_, with_holds_, small_, large_;
  std::vector<const Job*> long_reads_;  // These are the long reads that have their holds.
  bool changed_ = false;
  Clock::time_point last_start_;
  BackgroundThread thread_{"hotrows-read"};
};

}  // namespace hotrows
