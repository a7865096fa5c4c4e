#include "executor/versions.h"

#include "executor/job_tracker.h"

namespace hotrows {

void Versions::publish(uint64_t version) {
  for (uint64_t seen = visible_; seen < version;) visible_.compare_exchange_weak(seen, version);
}

void Versions::commit(std::span<Job* const> jobs, std::atomic<uint64_t>& first_version) {
  if (std::ranges::all_of(jobs, &Job::fills_draft)) return;
  std::lock_guard lock(commit_mutex_);
  const auto now = Clock::now();
  // A switch of tables raises the visible version without a write.
  uint64_t version = std::max(committed_, visible());
  std::vector<Job*> numbered;
  for (Job* job : jobs) {
    if (job->abandoned(now)) job->error = timed_out(*job);
    if (job->failed() || job->fills_draft) continue;
    job->version = version = job->replayed_version ? job->replayed_version : version + 1;
    numbered.push_back(job);
  }
  if (numbered.empty()) return;
  first_version = numbered[0]->version;
  if (logged()) log_.append(numbered);
  committed_ = std::max(committed_, version);
}

}  // namespace hotrows
