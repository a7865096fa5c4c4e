// This file runs the read ops that supply inputs to a dense op or a model.
#pragma once

#include "engine/engine.h"

namespace hotrows {

// `InputReads` validates a set of read ops and reports the shapes of their results. The caller then
// allocates device memory, and `run` has the Executor write the rows straight into it.
class InputReads {
 public:
  // A `Result` describes the rows that one op will return.
  struct Result {
    std::vector<int64_t> shape;
    DType dtype;
  };

  // With `may_defer`, only the shapes of a large request are validated here. Its ids are copied and
  // validated in `run`, which overlaps with other work that the caller has given the device by
  // then. The request's memory must stay valid until `run`.
  InputReads(std::shared_ptr<Engine> engine, Request request, double timeout, bool may_defer);

  const std::vector<Result>& results() const { return results_; }
  // Returns how many values the ops read from their tables. For a pool, that may be far more than
  // the size of its result.
  size_t values() const { return values_; }
  // Returns the table that a row of an op's result comes from, for error messages. The names remain
  // after `run`, which lets go of the tables themselves.
  const std::string& table_name(size_t op, size_t row) const {
    const std::vector<std::string>& names = table_names_.at(op);
    return names[row % names.size()];
  }
  // Returns whether the reads have not run yet and one of their tables has been replaced or
  // dropped.
  bool stale() const;
  // Writes each op's rows to its address, and returns the version. It does not report which ids
  // were found.
  uint64_t run(const std::vector<uintptr_t>& addresses, const Checkpoint& checkpoint);
  void close();

 private:
  bool validate_shapes_only();

  std::shared_ptr<Engine> engine_;
  Request request_;
  Clock::time_point deadline_;
  std::unique_ptr<Job> job_;  // This is null while validation is deferred.
  std::vector<Result> results_;
  size_t values_ = 0;
  std::vector<std::shared_ptr<Table>> tables_;  // The tables of each op in turn.
  std::vector<std::vector<std::string>> table_names_;
};

}  // namespace hotrows
