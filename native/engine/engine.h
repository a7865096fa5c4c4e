// A device with its tables: all that a transport needs to run a request.
#pragma once

#include <unordered_map>

#include "executor/executor.h"
#include "request/catalog.h"
#include "wire/request_parser.h"

namespace hotrows {

struct Limits {
  size_t max_message_bytes;
  size_t max_queue;
  double write_id_seconds;
};

// A caller's own memory for the result of a read op; on the device if its ids are, or its job's
// rows stay.
struct Destination {
  void* rows;
  uint8_t* found;
};

// A job's life: check, reserve, the Executor's submit, then collect. All its jobs and tables must
// be gone before an Engine is.
class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Limits& limits);

  Shard shard;  // Of the tables that are made for it.

  Backend& backend() { return *backend_; }
  Catalog& catalog() { return catalog_; }
  Executor& executor() { return executor_; }
  WriteDedup& write_dedup() { return write_dedup_; }
  WriteLog& log() { return log_; }
  const Limits& limits() const { return limits_; }
  AdmissionControl& admission() { return admission_; }
  StagingPool& staging() { return staging_; }
  // For whoever has the turn. Two searches at once would only share the memory's bandwidth.
  Searcher& searcher() { return *searcher_; }
  std::timed_mutex& search_mutex() { return search_mutex_; }
  // The bell of the jobs that Python waits for.
  int finished_fd() const { return finished_fd_; }

  // Uses the device, and returns why it no longer works, or nothing.
  std::optional<std::string> failure();

  Request parse(const Envelope& envelope, uint64_t client) const {
    return parse_request(envelope, limits_.max_message_bytes, client);
  }
  // `timeout` is in seconds, and may be infinite.
  std::unique_ptr<Job> validate(Request request, double timeout);
  // Throws what one server with all the rows would, short of KeyNotFound, and runs nothing.
  // Returns the digest of a write's contents, and whether it has applied here under a named id.
  std::pair<uint64_t, bool> validate_unsplit(Request request);
  // Requests that were refused for a key of another shard.
  uint64_t misrouted() const { return misrouted_; }
  // Whether `reserve` may take long, and so should not run on an event loop.
  static bool slow_to_reserve(const Job& job);
  // Allocates what the job still needs. With no destinations, results stay in the job.
  void reserve(Job& job, std::span<const Destination> destinations = {});
  // Throws the error of a job that is done, or completes its destinations.
  void collect(const Job& job, std::span<const Destination> destinations = {});
  // Reserves, submits, waits and collects.
  void run(Job& job, std::span<const Destination> destinations = {});

  // Runs a write of one op on a table that is not listed yet. It has no version, and is not logged.
  void write_draft(Request request, std::shared_ptr<Table> table);
  // Applies logged writes, each under its version. `since` has the version at which each table was
  // restored: its earlier ops are left out, as are those on a table that is gone.
  void replay(std::span<const std::pair<uint64_t, std::span<const std::byte>>> records,
              const std::unordered_map<std::string, uint64_t>& restored_at, int log_format);
  // Returns once earlier writes have applied. Later ones wait for the Executor's
  // `end_write_barrier`.
  uint64_t begin_write_barrier(double timeout);

 private:
  const std::unique_ptr<Backend> backend_;
  const Limits limits_;
  Catalog catalog_;
  StagingPool staging_;
  AdmissionControl admission_;
  WriteDedup write_dedup_;
  WriteLog log_;
  std::mutex probe_mutex_;
  Memory probe_memory_;  // Pinned, so that a full device still has room for it.
  uint16_t probe_count_ = 0;
  const std::unique_ptr<Searcher> searcher_ = backend_->make_searcher();
  std::timed_mutex search_mutex_;
  std::atomic<uint64_t> misrouted_{0};
  Executor executor_;
  const int finished_fd_ = executor_.make_event_fd();
};

}  // namespace hotrows
