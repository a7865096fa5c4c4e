// This file declares the parts of the Python module hotrows_server._native and their shared
// helpers. A binding only converts its arguments, releases the GIL and calls the engine.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "calls/exchange.h"

namespace hotrows::bindings {

namespace py = pybind11;
using namespace py::literals;

using EngineClass = py::class_<Engine, std::shared_ptr<Engine>>;

// A `TableHandle` is Python's reference to a table. Like the other handles, it keeps its engine
// alive, because Python may free objects in any order.
struct TableHandle {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Table> table;

  ~TableHandle() {
    py::gil_scoped_release unlocked;  // Freeing a table can be slow.
    table.reset();
  }
};
using TableClass = py::class_<TableHandle>;

// A `SchedulerHandle` is Python's reference to a Scheduler.
struct SchedulerHandle {
  SchedulerHandle(std::shared_ptr<Engine> of, double slow_seconds)
      : engine(std::move(of)), scheduler(*engine, slow_seconds) {}

  const std::shared_ptr<Engine> engine;
  Scheduler scheduler;
};

TableClass bind_tables(py::module_& module);
EngineClass bind_engine(py::module_& module);
void bind_messages(py::module_& module, EngineClass& engine);
void bind_calls(py::module_& module);
void bind_lanes(py::module_& module);
void bind_arrays(EngineClass& engine);
void bind_storage(py::module_& module, EngineClass& engine, TableClass& table);
void bind_compute(py::module_& module, EngineClass& engine);
void bind_search(EngineClass& engine);
void bind_dense(py::module_& module);
void bind_dlpack(py::module_& module);

// Sets Python's current exception to the hotrows error of this failure.
void set_python_error(const Failure& failure);

// Converts the SDK's Plan tuples, whose arrays Python has replaced with descriptions, to a request.
Request request_of(const std::vector<py::tuple>& plans, bool writes);

using Unlocked = py::call_guard<py::gil_scoped_release>;

template <class Work>
auto unlocked(Work work) {
  py::gil_scoped_release released;
  return work();
}

inline py::tuple histogram_tuple(const Histogram& h) {
  return py::make_tuple(std::vector(h.bounds.begin(), h.bounds.end()), h.counts, h.sum);
}

// Releases the GIL for work on at least 1 MiB. Copying less is faster than releasing the GIL and
// taking it back.
inline std::optional<py::gil_scoped_release> unlock_for(size_t bytes) {
  if (bytes < size_t{1} << 20) return std::nullopt;
  return std::optional<py::gil_scoped_release>(std::in_place);
}

// Serialises the message that `write` produces into a new `bytes` object. Pass `size` if it is
// already known.
template <class Write>
py::bytes encode(Write write, std::optional<size_t> size = {}) {
  if (!size) size = protobuf::encoded_size(write);
  py::bytes message(nullptr, *size);
  protobuf::Writer out(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(message.ptr())));
  {
    const auto unlocked = unlock_for(*size);
    write(out);
  }
  return message;
}

inline std::span<const std::byte> bytes_of(const py::bytes& message) {
  return std::as_bytes(std::span(static_cast<std::string_view>(message)));
}

}  // namespace hotrows::bindings
