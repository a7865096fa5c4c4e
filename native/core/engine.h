// A device with its tables: all that a transport needs to run a request.
#pragma once

#include "core/catalog.h"
#include "core/executor.h"
#include "core/probe.h"
#include "core/scan.h"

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

  Backend& backend() { return *backend_; }
  Catalog& catalog() { return catalog_; }
  Executor& executor() { return executor_; }
  const Ledger& ledger() const { return ledger_; }
  const Limits& limits() const { return limits_; }
  Admission& admission() { return admission_; }

  // Uses the device, and returns why it no longer works, or nothing.
  std::optional<std::string> failure();

  // `timeout` is in seconds, and may be infinite.
  std::unique_ptr<Job> check(Request request, double timeout);
  // Whether `reserve` may take long, and so should not run on an event loop.
  static bool slow_to_reserve(const Job& job);
  // Allocates what the job still needs. With no destinations, results stay in the job.
  void reserve(Job& job, std::span<const Destination> destinations = {});
  // Throws the error of a job that is done, or completes its destinations.
  void collect(const Job& job, std::span<const Destination> destinations = {});
  // Reserves, submits, waits and collects.
  void run(Job& job, std::span<const Destination> destinations = {});

  // Copies all of a table to the host, at one version. Writes wait meanwhile; reads do not.
  TableCopy scan(Table& table, double timeout);
  // Returns once earlier writes have applied. Later ones wait for the Executor's `release_writes`.
  uint64_t hold_writes(double timeout);

 private:
  const std::unique_ptr<Backend> backend_;
  const Limits limits_;
  Catalog catalog_;
  StagingPool staging_;
  Admission admission_;
  Ledger ledger_;
  Probe probe_;
  Executor executor_;
};

}  // namespace hotrows
