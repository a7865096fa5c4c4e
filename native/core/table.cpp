#include "core/table.h"

#include "core/errors.h"
#include "core/text.h"

namespace hotrows {

Table::Table(Backend& backend, std::string name, const TableSettings& settings)
    : backend_(backend), name_(std::move(name)), settings_(settings) {
  rows_ = allocate("rows", size_of(settings.dtype),
                   "use fewer rows, a smaller dim or a 16-bit dtype, or drop a table");
  backend_.initialise(rows(), settings.init);
}

RowsView Table::rows() const {
  return {rows_.get(), settings_.num_rows, settings_.dim, settings_.dtype};
}

Memory Table::allocate(const char* what, size_t element_bytes, const char* advice) {
  // In floating point, since the product may be past 64 bits.
  const double bytes = static_cast<double>(settings_.num_rows) * settings_.dim * element_bytes;
  if (bytes < 0x1p60) {
    if (Memory memory = backend_.allocate(elements() * element_bytes)) return memory;
  }
  const DeviceMemory room = backend_.memory();
  throw OutOfMemory(text("table ", quote(name_), " does not fit: it needs ", bytes_text(bytes),
                         " of memory for its ", what, ", and ", backend_.device(), " has ",
                         bytes_text(room.free), " free of ", bytes_text(room.total), "; ", advice));
}

Memory Table::make_state() {
  Memory state = allocate("optimizer state", sizeof(float),
                          "drop a table, or train this one with SGD, which keeps no state");
  backend_.fill(reinterpret_cast<float*>(state.get()), elements(),
                settings_.optimizer.initial_state);
  return state;
}

void Table::adopt_state(Memory state) {
  state_memory_ = std::move(state);
  state_ = reinterpret_cast<float*>(state_memory_.get());
}

StepRule Table::next_step(std::optional<double> lr) {
  const Optimizer& optimizer = settings_.optimizer;
  const uint64_t number = ++steps_;
  const double decayed = lr.value_or(optimizer.lr) / (1 + (number - 1) * optimizer.lr_decay);
  return {number, static_cast<float>(decayed), optimizer.eps, optimizer.kind};
}

}  // namespace hotrows
