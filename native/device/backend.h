// The one interface between the engine and a device.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/cache_view.h"
#include "device/hash_index.h"
#include "device/searcher.h"
#include "device/shard.h"
#include "device/views.h"
#include "memory/budget.h"
#include "memory/memory.h"

namespace hotrows {

struct Job;
struct Step;
class Table;

// Steps on distinct tables, which may therefore run at once.
using Wave = std::vector<const Step*>;

struct Refill {
  std::shared_ptr<Table> table;
  bool ages = false;
};

// Runs one batch at a time, and returns without waiting for it. Arguments stay alive and unchanged
// until `done`. An OutOfMemory leaves nothing started; any other error means a broken device.
class Stream {
 public:
  virtual ~Stream() = default;

  // Sets the error of a job that there is no memory for, and runs the others.
  virtual void read(std::span<Job* const> jobs) = 0;
  // All of a write that does not change its tables. Fills its tallies, and raises the fault of
  // a job with bad device data or with a key that may not be absent.
  virtual void prepare(std::span<Job* const> jobs) = 0;
  // Applies steps of the batch just prepared, wave after wave, and refills caches. Needs no memory
  // and never refuses.
  virtual void apply(std::span<const Wave> waves, std::span<const Refill> refills) = 0;
  // In place of `apply`.
  virtual void abandon() = 0;

  // Never waits, but may do a little of the work itself.
  virtual bool done() = 0;
};

// Safe to call from any thread. Calls block, so the Executor uses only Streams.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string device() const = 0;
  virtual std::string device_name() const = 0;
  // The GPU's UUID, by which NVML knows it. Empty for any other device.
  virtual std::string device_uuid() const { return ""; }
  // Within the cap, if there is one.
  DeviceMemory memory() const;
  // Caps the device's memory, of which the process holds `taken` already. Before any table.
  void limit_memory(size_t limit, size_t taken);
  bool memory_limited() const { return budget_.limited(); }
  // For dense work on the same device.
  const std::shared_ptr<MemoryBudget>& budget() const { return shared_budget_; }
  // Whether kernels can write to any host memory, and not only to `allocate_staging`'s.
  virtual bool shares_host_memory() const = 0;

  // Both return null if there is no room.
  Memory allocate(size_t bytes, Placement placement);
  virtual Memory allocate_staging(size_t bytes) = 0;
  // As `allocate_staging`, but throws OutOfMemory, saying what the memory was for and what to do.
  Memory require_staging(size_t bytes, const char* purpose, const char* advice);
  // For a message about an allocation that failed: the cause, if that is not a lack of free memory,
  // as a clause that starts with a comma. Otherwise it is empty.
  std::string allocation_failure_cause(double bytes, Placement placement) const;
  // Null where memory cannot grow in place.
  std::unique_ptr<VirtualRegion> reserve(Placement placement);

  // Gives slot s the initial row of key s.
  virtual void initialise(const RowsView& rows, const Init& init, Shard shard) = 0;
  virtual void fill(float* values, size_t count, float value) = 0;
  virtual void clear(void* device, size_t bytes) = 0;
  // From memory of this placement, to more of the same or to the host.
  virtual void copy(void* to, const void* from, size_t bytes, Placement placement) = 0;
  // Places every key of one index in the empty cells of another.
  virtual void rehash(const IndexView& from, const IndexView& to) = 0;

  virtual std::unique_ptr<Stream> make_stream(bool writes) = 0;
  virtual std::unique_ptr<Searcher> make_searcher() = 0;

 protected:
  // As `memory`, `allocate` and `reserve`, which add the cap.
  virtual DeviceMemory physical_memory() const = 0;
  virtual Memory allocate_block(size_t bytes, Placement placement) = 0;
  virtual std::unique_ptr<VirtualRegion> reserve_region(Placement placement) = 0;
  // Frees what the backend keeps on the device for later batches.
  virtual void release_cached() {}

  const std::shared_ptr<MemoryBudget> shared_budget_ = std::make_shared<MemoryBudget>();
  MemoryBudget& budget_ = *shared_budget_;

 private:
  class ChargedRegion;
  bool charge(size_t bytes);
};

std::unique_ptr<Backend> make_cpu_backend();
// Throws Unavailable, saying what is missing.
std::unique_ptr<Backend> make_cuda_backend(int ordinal);
// The CUDA release and architectures that this build has, or nothing.
std::string cuda_build();

}  // namespace hotrows
