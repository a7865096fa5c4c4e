// The read ops among a dense op's or a model's inputs. Their rows go to the caller's own memory on
// the device.
#pragma once

#include "engine/engine.h"

namespace hotrows {

class InputReads {
 public:
  struct Result {
    std::shared_ptr<Table> table;
    std::vector<int64_t> shape;
    DType dtype;
  };

  // With `may_defer`, a large request has only its shapes checked now, and its ids are copied and
  // checked in `run`, by when the caller has given the device other work. The request's memory must
  // last until then.
  InputReads(std::shared_ptr<Engine> engine, Request request, double timeout, bool may_defer);

  const std::vector<Result>& results() const { return results_; }
  // For errors. Unlike the results, which would keep their tables alive, these outlast `run`.
  const std::string& table_name(size_t op) const { return table_names_.at(op); }
  // Roughly, the bytes that it moves.
  size_t work() const { return work_; }
  // Whether a table has been switched out, and it has not run.
  bool stale() const;
  // Takes the address for each op's rows, and returns the version. Nobody asks what was found.
  uint64_t run(std::span<const uintptr_t> addresses);
  void close();

 private:
  void add_result(const Op& op);
  bool validate_shapes_only();

  std::shared_ptr<Engine> engine_;
  Request request_;
  Clock::time_point deadline_;
  std::unique_ptr<Job> job_;  // Null while it is deferred.
  std::vector<Result> results_;
  std::vector<std::string> table_names_;
  size_t work_ = 0;
};

}  // namespace hotrows
