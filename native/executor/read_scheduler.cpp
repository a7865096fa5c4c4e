#include "executor/read_scheduler.h"

#include <utility>

#include "request/read_slices.h"

namespace hotrows {
namespace {

constexpr size_t kSmallStreams = 3;
// A client's further reads of this much work wait, so that it cannot take most of the turns.
constexpr size_t kHugeWork = size_t{4} << 30;
constexpr ptrdiff_t kHugeReadsPerClient = 2;

// Returns the tables that must not change from the job's start until its end, or its search's end.
std::vector<Table*> tables_to_hold(const Job& job) {
  std::vector<Table*> tables;
  if (job.searched) tables.push_back(job.searched.get());
  for (size_t i = 0; job.sliced && i < job.ops.size(); ++i)
    tables.push_back(job.ops[i].table.get());
  return tables;
}

bool paused(const Job& job) {
  const auto from = job.large() ? TableAccess::Pause::kLargeReads : TableAccess::Pause::kAllReads;
  return std::ranges::any_of(job.ops, [&](const Op& op) { return op.table->access.pause >= from; });
}

void count_running(const Job& job, int change) {
  for (const Op& op : job.ops) {
    TableAccess& access = op.table->access;
    (job.large() ? access.running_large_reads : access.running_small_reads) += change;
  }
}

}  // namespace

ReadScheduler::ReadScheduler(Backend& backend, JobTracker& tracker, const Versions& versions,
                             WriteScheduler& writes)
    : tracker_(tracker), versions_(versions), writes_(writes), costs_(backend.costs()) {
  for (size_t i = 0; i < batches_.size(); ++i) {
    batches_[i].stream =
        backend.make_stream(i < kSmallStreams ? StreamKind::kSmallReads : StreamKind::kLargeReads);
  }
}

void ReadScheduler::add(Job& job) {
  if (job.large()) {
    for (const Op& op : job.ops) ++op.table->access.large_reads;
  }
  if (!job.sliced && !job.searched) return enqueue(job);
  without_holds_.push_back(&job);
  changed_ = true;
}

void ReadScheduler::enqueue(Job& job) { (job.large() ? large_ : small_).push_back(&job); }

bool ReadScheduler::may_hold(const Job& job) const {
  const auto huge_of_client = [&](const Job* each) {
    return each->work > kHugeWork && each->client == job.client;
  };
  if (huge_of_client(&job) && job.client != AdmissionControl::kOnlyClient &&
      std::ranges::count_if(long_reads_, huge_of_client) >= kHugeReadsPerClient) {
    return false;
  }
  return !writes_.has_earlier_write(tables_to_hold(job), job.times.submitted);
}

void ReadScheduler::take_holds() {
  std::erase_if(without_holds_, [&](Job* job) {
    if (!may_hold(*job)) return false;
    for (Table* table : tables_to_hold(*job)) ++table->access.holds;
    job->holds_searched = job->searched != nullptr;
    if (job->sliced) long_reads_.push_back(job);
    with_holds_.push_back(job);
    return true;
  });
  std::erase_if(with_holds_, [&](Job* job) {
    const auto written = [](const Table* table) { return table->access.in_write_batch; };
    if (std::ranges::any_of(tables_to_hold(*job), written)) return false;
    enqueue(*job);
    return true;
  });
}

bool ReadScheduler::start_batches() {
  if (std::exchange(changed_, false)) take_holds();
  bool moved = false;
  for (size_t i = 0; i < batches_.size(); ++i) {
    Queue& queue = i < kSmallStreams ? small_ : large_;
    if (!queue.empty() && batches_[i].jobs.empty()) moved |= start_batch(batches_[i], queue);
  }
  return moved;
}

bool ReadScheduler::start_batch(Batch& batch, Queue& queue) {
  const auto now = Clock::now();
  // The version is read before the jobs are checked. A switch retires its old tables before it
  // raises the version, so no job reads an old table at the new version.
  const uint64_t version = versions_.visible();
  size_t work = 0;
  bool has_strings = false;
  std::erase_if(queue, [&](Job* job) {
    // A batch ends only when its slowest job does, so all of them together are still small.
    const bool full = !batch.jobs.empty() && (job->large() || work + job->work > kSmallWork ||
                                              batch.jobs.size() == kMaxBatchJobs);
    if (full || paused(*job)) return false;
    if (fail_if_abandoned(*job, now)) return true;
    if (!job->started()) {
      job->times.started = now;
      job->version = version;
      has_strings |=
          std::ranges::any_of(job->ops, [](const Op& op) { return op.strings.has_value(); });
    }
    work += job->work;
    count_running(*job, 1);
    add_next_slice(*job, costs_, batch.parts);
    batch.jobs.push_back(job);
    return true;
  });
  if (batch.jobs.empty()) return false;
  last_start_ = now;
  const auto launch = [&batch, has_strings] {
    for (size_t i = 0; has_strings && i < batch.jobs.size(); ++i) {
      for (Op& op : batch.jobs[i]->ops) {
        if (op.strings) refresh_string_keys(op);
      }
    }
    batch.stream->read(batch.parts);
  };
  if (has_strings && batch.jobs[0]->large()) {
    batch.launching = thread_.run(launch);
  } else {
    launch();
  }
  return true;
}

bool ReadScheduler::finish_batches() {
  bool moved = false;
  for (Batch& batch : batches_) {
    if (batch.jobs.empty()) continue;
    if (batch.launching.valid()) {
      if (!is_ready(batch.launching)) continue;
      batch.launching.get();
    }
    if (!batch.stream->done()) continue;
    finish_batch(batch);
    moved = true;
  }
  return moved;
}

void ReadScheduler::finish_batch(Batch& batch) {
  for (const ReadPart& part : batch.parts) {
    Op& op = *part.op;
    if (!op.block_counters.empty() &&
        op.table->count_read(op.collect_counters(part.ids()), part.ids()))
      writes_.add_refill(op.table);
  }
  batch.parts.clear();
  const auto started = batch.jobs[0]->times.started;
  std::erase_if(batch.jobs, [&](Job* job) {
    count_running(*job, -1);
    // The backend may have left out the rest of such a job.
    if (job->withdrawn) job->error = timed_out(*job);
    if (!job->error && job->progress.op < job->ops.size()) {
      large_.push_back(job);
      return true;
    }
    release(*job);
    return false;
  });
  tracker_.finish_batch(batch.jobs, Clock::now() - started);
  batch.jobs.clear();
}

// Gives up a job's use of its tables. The hold on a searched table lasts until the search ends.
void ReadScheduler::release(Job& job) {
  if (!job.large()) return;
  const bool holds = std::erase(long_reads_, &job);
  for (const Op& op : job.ops) {
    --op.table->access.large_reads;
    op.table->access.holds -= holds;
  }
  changed_ = true;
  writes_.reconsider();
}

void ReadScheduler::fail(Job& job, std::exception_ptr error) {
  release(job);
  tracker_.fail(job, std::move(error));
}

// Ends a queued job if it may no longer run, and returns whether it did so. A long read that has
// started keeps its tables even if they are replaced, so that frequent releases cannot keep it from
// finishing.
bool ReadScheduler::fail_if_abandoned(Job& job, Clock::time_point now) {
  if (job.started() && !job.abandoned(now)) return false;
  auto error = job.started() ? timed_out(job) : reason_not_to_start(job, now);
  if (!error) return false;
  fail(job, std::move(error));
  return true;
}

void ReadScheduler::drop_abandoned(Clock::time_point now) {
  for (Queue* queue : {&without_holds_, &with_holds_, &small_, &large_})
    std::erase_if(*queue, [&](Job* job) { return fail_if_abandoned(*job, now); });
  for (Batch& batch : std::span(batches_).subspan(kSmallStreams)) {
    if (!batch.jobs.empty() && batch.jobs[0]->abandoned(now)) batch.jobs[0]->withdrawn = true;
  }
}

void ReadScheduler::wait_until_stopped() {
  for (Batch& batch : batches_) {
    if (batch.launching.valid()) std::exchange(batch.launching, {}).wait();
    batch.stream->wait_until_stopped();
  }
}

void ReadScheduler::fail_all(const std::exception_ptr& error) {
  for (Batch& batch : batches_) {
    batch.parts.clear();
    for (Job* job : std::exchange(batch.jobs, {})) fail(*job, error);
  }
  for (Queue* queue : {&without_holds_, &with_holds_, &small_, &large_}) {
    for (Job* job : std::exchange(*queue, {})) fail(*job, error);
  }
}

}  // namespace hotrows
