// This file declares the Engine, through which every transport runs its requests.
#pragma once

#include <unordered_map>

#include "engine/searcher_pool.h"
#include "executor/executor.h"
#include "request/catalog.h"
#include "wire/request_parser.h"

namespace hotrows {

// `Limits` holds an Engine's limits on message size, queued jobs and the retention of write ids.
struct Limits {
  size_t max_message_bytes;
  size_t max_queue;
  double write_id_seconds;
};

// A `Destination` is the caller's own memory for the result of a read op. It is device memory if
// the op has `rows_on_device`, and otherwise host memory.
struct Destination {
  void* rows;
  uint8_t* found;
};

// An `Engine` owns one device's backend, catalog, queue, log and Executor. A request goes through
// `parse` (if it is serialised), `validate`, `reserve`, `Executor::submit` and `collect`. If
// `collect` throws Stale, a table was replaced in the meantime, and the caller starts again from
// the request.
//
// All jobs and tables must be destroyed before their Engine.
class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Limits& limits);

  Shard shard;  // New tables are created as this shard's part of the whole table.

  Backend& backend() { return *backend_; }
  Catalog& catalog() { return catalog_; }
  Executor& executor() { return executor_; }
  WriteDedup& write_dedup() { return write_dedup_; }
  WriteLog& log() { return log_; }
  const Limits& limits() const { return limits_; }
  AdmissionControl& admission() { return admission_; }
  StagingPool& staging() { return staging_; }
  // Short sweeps have a searcher of their own, so that they do not wait for long ones.
  SearcherPool& searchers(bool short_sweep) { return short_sweep ? short_searchers_ : searchers_; }
  // Returns the eventfd that is signalled when a job that Python is watching finishes.
  int finished_fd() const { return finished_fd_; }

  // Tests the device by running a small kernel. Returns the cause if the device has failed.
  std::optional<std::string> failure();

  // Parses a serialised read or write from `client`, within this engine's limit on message size.
  Request parse(const Envelope& envelope, uint64_t client) const {
    return parse_request(envelope, limits_.max_message_bytes, client);
  }
  // Validates a request and returns its job. `timeout` is in seconds, and may be infinite.
  std::unique_ptr<Job> validate(Request request, double timeout);
  // Validates a request that has the keys of all shards, without running it. It throws the errors
  // that a single server would throw, except KeyNotFound. Returns the digest of a write's contents,
  // and whether the write has already applied here under a named id.
  std::pair<uint64_t, bool> validate_unsplit(Request request);
  // Returns the number of requests that were rejected for having a key of another shard.
  uint64_t misrouted() const { return misrouted_; }
  // Returns whether `reserve` may be slow, and so should not run on an event loop.
  static bool slow_to_reserve(const Job& job);
  // Allocates memory for a read's results, unless kernels can write straight to `destinations`,
  // which has one for each op of the request. Without destinations, the results stay in the job.
  void reserve(Job& job, std::span<const Destination> destinations = {});
  // Throws the error of a finished job, if it has one. Otherwise it copies to `destinations` any
  // results that are not already there.
  void collect(const Job& job, std::span<const Destination> destinations = {});
  // Runs a validated job to its end: reserves, submits, waits and collects.
  void run(Job& job, std::span<const Destination> destinations = {},
           const Checkpoint& checkpoint = {});

  // Runs a write of one op on a table that is not yet in the catalog. The write gets no version and
  // is not logged.
  void write_draft(Request request, std::shared_ptr<Table> table);
  // Applies writes from the log, each at its original version. `restored_at` gives the version at
  // which each table was restored. Ops up to that version are skipped, as are ops on tables that
  // are not listed.
  void replay(std::span<const std::pair<uint64_t, std::span<const std::byte>>> records,
              const std::unordered_map<std::string, uint64_t>& restored_at, int log_format);
  // Waits until no write is running, and returns the version. Writes then stay in the queue until
  // `Executor::end_write_barrier`.
  uint64_t begin_write_barrier(double timeout);
  // Waits until no write to these frozen tables is running, and returns a version that they have
  // reached. It delays no write.
  uint64_t wait_for_frozen(std::vector<const Table*> tables, double timeout);

 private:
  const std::unique_ptr<Backend> backend_;
  const Limits limits_;
  Catalog catalog_;
  StagingPool staging_;
  AdmissionControl admission_;
  WriteDedup write_dedup_;
  WriteLog log_;
  std::mutex probe_mutex_;
  // This is pinned host memory, so the test works even if the device is full.
  Memory probe_memory_;
  uint16_t probe_count_ = 0;
  // More searchers would only compete for memory bandwidth, and each takes scratch memory.
  SearcherPool searchers_{*backend_, 2}, short_searchers_{*backend_, 1};
  std::atomic<uint64_t> misrouted_{0};
  Executor executor_;
  const int finished_fd_ = executor_.make_event_fd();
};

}  // namespace hotrows
