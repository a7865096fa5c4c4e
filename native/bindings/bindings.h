// Bindings convert, release the GIL and call.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "engine/engine.h"
#include "wire/reply_writer.h"

namespace hotrows::bindings {

namespace py = pybind11;

using EngineClass = py::class_<Engine, std::shared_ptr<Engine>>;

// Python frees objects in any order, so each keeps its engine alive.
struct TableHandle {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Table> table;

  ~TableHandle() {
    py::gil_scoped_release unlocked;  // Freeing a table can take a while.
    table.reset();
  }
};
using TableClass = py::class_<TableHandle>;

TableClass bind_tables(py::module_& module);
EngineClass bind_engine(py::module_& module);
// Requests as serialised messages, from a server.
void bind_messages(py::module_& module, EngineClass& engine);
// Requests over sockets, which Python only sets up.
void bind_lanes(py::module_& module);
// Requests as arrays, from the caller's own process.
void bind_arrays(EngineClass& engine);
// What the Store needs to save tables and writes, and to bring them back.
void bind_storage(py::module_& module, EngineClass& engine, TableClass& table);
// The engine's part in a dense op: its message, its place in the queue, and its read ops.
void bind_compute(py::module_& module, EngineClass& engine);
void bind_search(py::module_& module, EngineClass& engine);
void bind_dense(py::module_& module);
void bind_dlpack(py::module_& module);

// Of hotrows._plan.Plans, as hotrows_server._local describes them.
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

// Less than this is copied sooner than the GIL could be handed over and taken back.
inline std::optional<py::gil_scoped_release> unlock_for(size_t bytes) {
  if (bytes < size_t{1} << 20) return std::nullopt;
  return std::optional<py::gil_scoped_release>(std::in_place);
}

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
