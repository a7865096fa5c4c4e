#include "executor/job_tracker.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include "base/errors.h"

namespace hotrows {

void make_adaptive([[maybe_unused]] std::mutex& mutex) {
#ifdef PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP
  *mutex.native_handle() = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
#endif
}

std::exception_ptr reason_not_to_start(const Job& job, Clock::time_point now) {
  if (job.abandoned(now)) return timed_out(job);
  return job.stale() ? std::make_exception_ptr(Stale()) : nullptr;
}

std::exception_ptr timed_out(const Job& job) {
  if (job.kind == JobKind::kRead && job.started()) {
    return std::make_exception_ptr(Timeout(
        "the read was stopped at its deadline; allow a longer timeout, or send fewer ids at a "
        "time"));
  }
  return std::make_exception_ptr(
      Timeout("the request was still queued at its deadline, and did not run; allow a longer "
              "timeout, or send the server less"));
}

JobTracker::JobTracker() { make_adaptive(mutex_); }

void JobTracker::add(Job& job, Clock::time_point now) {
  job.times.submitted = now;
  ++unfinished_;
}

ExecutorStats JobTracker::stats(JobKind kind) const {
  std::lock_guard lock(mutex_);
  return kind == JobKind::kRead ? read_stats_ : write_stats_;
}

void JobTracker::finish(Job& job) {
  std::lock_guard lock(mutex_);
  finish_locked(job, Clock::now());
}

void JobTracker::fail(Job& job, std::exception_ptr error) {
  job.error = std::move(error);
  finish(job);
}

void JobTracker::finish_batch(std::span<Job* const> jobs, Clock::duration device_time) {
  if (jobs.empty()) return;
  const auto now = Clock::now();
  std::lock_guard lock(mutex_);
  ExecutorStats& stats = jobs[0]->kind == JobKind::kRead ? read_stats_ : write_stats_;
  stats.batch_requests.observe(jobs.size());
  // This uses the host's clock, because CUDA events would cost a small read more than its kernel.
  stats.device_seconds.observe(to_seconds(device_time));
  for (Job* job : jobs) {
    stats.queue_seconds.observe(to_seconds(job->times.started - job->times.submitted));
    if (!job->failed()) {
      for (const Op& op : job->ops) op.table->count_rows(op.kind, op.selection.count);
    }
    finish_locked(*job, now);
  }
}

void JobTracker::finish_locked(Job& job, Clock::time_point now) {
  const int event_fd = job.event_fd;
  job.times.finished = now;
  --unfinished_;
  job.done = true;  // The job's owner may destroy it from here on.
  job_finished_.notify_all();
  if (event_fd >= 0) eventfd_write(event_fd, 1);
}

bool JobTracker::wait(Job& job, std::optional<Clock::duration> time) {
  const auto done = [&] { return job.done.load(); };
  if (done()) return true;
  std::unique_lock lock(mutex_);
  if (time) return job_finished_.wait_for(lock, *time, done);
  job_finished_.wait(lock, done);
  return true;
}

bool JobTracker::watch(Job& job, int event_fd) {
  std::lock_guard lock(mutex_);
  job.event_fd = event_fd;
  return !job.done;
}

int JobTracker::make_event_fd() {
  std::lock_guard lock(mutex_);
  return event_fds_.emplace_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd").get();
}

}  // namespace hotrows
