// A table: rows in slots, and the optimizer's state for them. In a dense table an id is its slot.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>

#include "core/backend.h"
#include "core/optimizer.h"
#include "core/request.h"

namespace hotrows {

struct TableSettings {
  uint32_t dim = 0;
  uint64_t num_rows = 0;
  DType dtype = DType::kFloat32;
  Init init;
  Optimizer optimizer;
};

class Table {
 public:
  // Allocates and initialises the rows, or throws OutOfMemory.
  Table(Backend& backend, std::string name, const TableSettings& settings);

  const std::string& name() const { return name_; }
  RowsView rows() const;
  float* state() const { return state_.load(); }

  bool lacks_state() const { return settings_.optimizer.has_state() && !state(); }
  // Returns the optimizer's first state, or throws OutOfMemory. The table has it once adopted.
  Memory make_state();
  void adopt_state(Memory state);
  // Counts a step. For the Executor alone.
  StepRule next_step(std::optional<double> lr);
  void count_rows(OpKind kind, uint64_t rows) { rows_by_op_[static_cast<int>(kind)] += rows; }

  double default_lr() const { return settings_.optimizer.lr; }
  uint64_t steps() const { return steps_; }
  uint64_t rows_by_op(OpKind kind) const { return rows_by_op_[static_cast<int>(kind)]; }
  size_t row_bytes() const { return settings_.num_rows * rows().row_bytes(); }
  size_t state_bytes() const { return state() ? elements() * sizeof(float) : 0; }

 private:
  size_t elements() const { return settings_.num_rows * settings_.dim; }
  Memory allocate(const char* what, size_t element_bytes, const char* advice);

  Backend& backend_;
  const std::string name_;
  const TableSettings settings_;
  Memory rows_, state_memory_;
  std::atomic<float*> state_{nullptr};
  std::atomic<uint64_t> steps_{0};
  std::array<std::atomic<uint64_t>, std::size(kOpNames)> rows_by_op_{};
};

}  // namespace hotrows
