// This file keeps track of the Executor's unfinished jobs, and tells their owners when they end.
#pragma once

#include <condition_variable>
#include <mutex>

#include "base/file_descriptor.h"
#include "base/stats.h"
#include "request/job.h"

namespace hotrows {

// A `JobTracker` counts the unfinished jobs, records their times in the metrics, and wakes whoever
// waits for one. Any thread may call it.
class JobTracker {
 public:
  JobTracker();

  void add(Job& job, Clock::time_point now);
  size_t unfinished() const { return unfinished_; }
  ExecutorStats stats(JobKind kind) const;

  // The owner of a job may destroy it as soon as one of these three methods has ended it.
  void finish(Job& job);
  void fail(Job& job, std::exception_ptr error);
  // Ends jobs of one kind that ran together, and that took `device_time` on the device.
  void finish_batch(std::span<Job* const> jobs, Clock::duration device_time);

  // Sleeps until the job is done, or for at most `time`. Returns whether it is done.
  bool wait(Job& job, std::optional<Clock::duration> time = {});
  // Arranges for `event_fd` to be signalled when the job is done. Returns false if it is already
  // done.
  bool watch(Job& job, int event_fd);
  // Returns a new eventfd, which stays open as long as the tracker might write to it.
  int make_event_fd();

 private:
  void finish_locked(Job& job, Clock::time_point now);

  mutable std::mutex mutex_;
  std::condition_variable job_finished_;
  std::atomic<size_t> unfinished_{0};
  std::vector<FileDescriptor> event_fds_;
  ExecutorStats read_stats_, write_stats_;
};

// Makes a thread spin briefly before it sleeps on this mutex. That suits a mutex that is held only
// briefly, because sleeping would take longer than a small read does.
void make_adaptive(std::mutex& mutex);

// Returns the error for a job that has not started and may no longer do so, or else null.
std::exception_ptr reason_not_to_start(const Job& job, Clock::time_point now);
// Returns the Timeout for a job that was withdrawn or reached its deadline before it took effect.
std::exception_ptr timed_out(const Job& job);

}  // namespace hotrows
