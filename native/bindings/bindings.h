// Bindings convert, release the GIL and call.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/engine.h"

namespace hotrows::bindings {

namespace py = pybind11;

using EngineClass = py::class_<Engine, std::shared_ptr<Engine>>;

// Python frees objects in any order, so each keeps its engine alive.
struct TableHandle {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Table> table;
};

void bind_tables(py::module_& module);
EngineClass bind_engine(py::module_& module);
// Requests as serialised messages, from a server.
void bind_messages(py::module_& module, EngineClass& engine);
// Requests as arrays, from the caller's own process.
void bind_arrays(EngineClass& engine);

}  // namespace hotrows::bindings
