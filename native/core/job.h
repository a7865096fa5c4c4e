// A request that has been checked, with its inputs copied to where the device can read them.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>

#include "core/request.h"
#include "core/staging.h"
#include "core/table.h"

namespace hotrows {

using Clock = std::chrono::steady_clock;

struct Op {
  OpKind kind;
  std::shared_ptr<Table> table;
  const int64_t* keys = nullptr;  // For a dense table, the same array as the slots.
  Selection selection;
  // The rows of a put, the gradients of an update, or what a read returns: a row for each bag.
  DType dtype = DType::kFloat32;
  const void* values = nullptr;
  void* rows = nullptr;
  uint8_t* found = nullptr;  // Null if all are.
  std::vector<int64_t> shape;
  bool unsigned_ids = false, skip_missing = false;
  // Arrays that the caller keeps on the device are checked there.
  bool ids_on_device = false, values_on_device = false, weights_on_device = false;

  size_t elements() const { return size_t{selection.bags} * table->rows().dim; }
  size_t bytes() const { return elements() * size_of(dtype); }
  // The largest magnitude that `values` may hold.
  float value_limit() const { return largest(kind == OpKind::kPut ? table->rows().dtype : dtype); }
};

// All that one write does to one table.
struct Step {
  Table* table;
  OpKind kind;
  std::optional<double> lr;
  std::vector<const Op*> parts;
  uint32_t count = 0;  // Ids, over all parts.
  // Set by the Executor: the step's place in its batch, and then its rule.
  size_t index = 0;
  StepRule rule{};
};

enum class JobKind : uint8_t {
  kRead,
  kWrite,
  kHold,  // Takes its turn among the writes, and holds back those after it.
};

// Belongs to whoever submitted it, who keeps it alive until it is done. The Executor owns no job,
// so it never frees memory.
struct Job {
  JobKind kind = JobKind::kRead;
  Admission::Place place;
  std::vector<Op> ops;
  std::vector<Step> steps;
  Memory inputs, outputs;
  size_t input_bytes = 0;
  uint32_t* fault = nullptr;  // In `inputs`. A kernel sets it on finding bad data.
  size_t work = 0;            // Roughly, the bytes that running it moves.
  Clock::time_point deadline = Clock::time_point::max();

  // The Executor's, until `done`.
  Clock::time_point submitted;
  bool watched = false;
  uint64_t version = 0;
  std::exception_ptr error;
  std::atomic<bool> withdrawn{false}, done{false};

  bool failed() const { return error || *fault; }
};

}  // namespace hotrows
