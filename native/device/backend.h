// This header defines the interface between the engine and a device. cpu/ and cuda/ implement it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/checkpoint.h"
#include "device/cache_view.h"
#include "device/hash_index.h"
#include "device/searcher.h"
#include "device/shard.h"
#include "device/views.h"
#include "memory/budget.h"
#include "memory/memory.h"

namespace hotrows {

struct Job;
struct ReadPart;
struct Step;
class Table;

// A `Wave` is a set of steps on distinct tables, which may therefore run concurrently. (A step is
// all that one write does to one table.)
using Wave = std::vector<const Step*>;

// A `Refill` asks a backend to copy newly hot rows into a table's cache and, if `ages` is set, to
// halve the cache's read counts.
struct Refill {
  std::shared_ptr<Table> table;
  bool ages = false;
};

// A `StreamKind` says what a stream runs. Small batches get the device before large ones do.
enum class StreamKind { kSmallReads, kLargeReads, kSmallWrites, kLargeWrites };

// `DeviceCosts` describes a device's speed. Work is measured in bytes of the device's own memory.
struct DeviceCosts {
  size_t slice_bytes;     // Long work is divided into slices of about this size.
  uint32_t bus_byte;      // This is the extra work of a byte that is in the host's memory.
  uint32_t initial_byte;  // This is the extra work of a byte of a random initial row.
};

// A `Stream` runs one batch of jobs at a time, asynchronously. The arguments of a call must stay
// alive and unchanged until `done` returns true. After an OutOfMemory nothing has been started; any
// other exception means that the device has failed.
class Stream {
 public:
  virtual ~Stream() = default;

  // Starts a batch of reads, in which the parts of each job are consecutive. If there is no memory
  // for a job, that job gets an error and the others run.
  virtual void read(std::span<const ReadPart> parts) = 0;
  // Starts the part of a write that leaves its tables unchanged. This fills the ops' counters, and
  // sets the fault flag of a job that has bad data on the device or lacks a required key.
  virtual void prepare(std::span<Job* const> jobs) = 0;
  // Applies steps of the batch that was just prepared, wave after wave, and then refills caches.
  // This allocates no memory and never rejects a write.
  virtual void apply(std::span<const Wave> waves, std::span<const Refill> refills) = 0;
  // Discards the prepared batch. Call it in place of `apply`.
  virtual void abandon() = 0;

  // Returns whether the batch has finished. It never waits, but may run a little of the work
  // itself.
  virtual bool done() = 0;
  // Waits until the stream runs nothing, even if the device has failed.
  void wait_until_stopped();
};

// A `Backend` allocates a device's memory and creates its streams and searchers. It is thread-safe.
// Its calls block, so the Executor uses only `Stream`s.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string device() const = 0;
  virtual std::string device_name() const = 0;
  // Returns the UUID by which NVML knows the GPU, or an empty string for any other device.
  virtual std::string device_uuid() const { return ""; }
  // Returns the device's free and total memory, within the `--memory` limit if there is one.
  DeviceMemory memory() const;
  // Limits the device's memory, of which the process already holds `taken`. Call this before
  // creating any table.
  void limit_memory(size_t limit, size_t taken);
  // Dense ops on the same device charge this budget too.
  const std::shared_ptr<MemoryBudget>& budget() const { return shared_budget_; }
  // Returns whether kernels can write to any host memory, and not only to staging memory.
  virtual bool shares_host_memory() const = 0;
  virtual DeviceCosts costs() const = 0;

  // Both functions return null if there is no room. Staging memory is host memory that kernels can
  // read and write; with a GPU it is pinned.
  Memory allocate(size_t bytes, Placement placement);
  virtual Memory allocate_staging(size_t bytes) = 0;
  // Works like `allocate_staging`, but throws an OutOfMemory that gives `purpose` and `advice`.
  Memory require_staging(size_t bytes, const char* purpose, const char* advice);
  // Explains a failed allocation, for an error message. It returns a clause that starts with a
  // comma, or an empty string if the cause was simply a lack of free memory.
  std::string allocation_failure_cause(double bytes, Placement placement) const;
  // Reserves addresses for memory that is mapped in chunks, or returns null if that is not
  // possible. Without `bytes`, the memory can grow in place to any size.
  std::unique_ptr<VirtualRegion> reserve(Placement placement, std::optional<size_t> bytes = {});

  // Fills a dense table's slots from `first` to the end of `rows` with the initial rows of their
  // ids.
  virtual void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard,
                          Placement placement) = 0;
  virtual void fill(float* values, size_t count, float value, Placement placement) = 0;
  virtual void clear(void* device, size_t bytes) = 0;
  // Copies from memory with this placement to memory with the same placement, or to the host.
  virtual void copy(void* to, const void* from, size_t bytes, Placement placement) = 0;
  // Inserts every key of `from` into `to`, whose cells must be empty.
  virtual void rehash(const IndexView& from, const IndexView& to) = 0;
  // Turns lengths in the device's memory, of shape [sums.size(), bags], into offsets. It returns
  // device memory with `bags` + 1 uint32 offsets for each row, which start at 0, and writes each
  // row's sum to `sums`. A length that is negative or over 2^31 counts as 2^31, so that the sum
  // shows it. It sets `has_long_bag` to 1 if a bag is long. Both outputs must be staging memory.
  // Only a GPU takes a caller's arrays in its memory.
  virtual Memory scan_lengths(const int64_t* lengths, uint32_t bags, std::span<uint64_t> sums,
                              uint64_t* has_long_bag);

  virtual std::unique_ptr<Stream> make_stream(StreamKind kind) = 0;
  virtual std::unique_ptr<Searcher> make_searcher() = 0;

 protected:
  // `memory`, `allocate` and `reserve` call these functions, and apply the memory limit on top.
  virtual DeviceMemory physical_memory() const = 0;
  virtual Memory allocate_block(size_t bytes, Placement placement) = 0;
  virtual std::unique_ptr<VirtualRegion> reserve_region(Placement placement,
                                                        std::optional<size_t> bytes) = 0;
  // Frees the device memory that the backend caches for later batches.
  virtual void release_cached() {}

  const std::shared_ptr<MemoryBudget> shared_budget_ = std::make_shared<MemoryBudget>();
  MemoryBudget& budget_ = *shared_budget_;

 private:
  class ChargedRegion;
  bool charge(size_t bytes);
};

std::unique_ptr<Backend> make_cpu_backend();
// Throws Unavailable, with a message that says what is missing.
std::unique_ptr<Backend> make_cuda_backend(int ordinal);
// Returns this build's CUDA version and architectures, or an empty string if it has no CUDA.
std::string cuda_build();
// Lets this thread make CUDA calls while another thread captures a CUDA graph. By default, CUDA
// fails such calls and spoils the capture.
void ignore_other_threads_captures();

}  // namespace hotrows
