// This file defines the module hotrows_server._native, and translates C++ errors to hotrows' Python
// exceptions.
#include "base/errors.h"
#include "base/stats.h"
#include "bindings/bindings.h"
#include "request/catalog.h"

namespace hotrows::bindings {
namespace {

void raise_python_class(std::exception_ptr thrown) {
  if (!thrown) return;
  report_errors([&] { std::rethrow_exception(thrown); },
                [](const Error& error) { set_python_error(Failure::of(error)); });
}

}  // namespace

void set_python_error(const Failure& failure) {
  const py::object exception = py::module_::import("hotrows._wire.error_codec")
                                   .attr("parse_error")(py::bytes(failure.encoded));
  py::set_error(py::type::of(exception), exception);
}

PYBIND11_MODULE(_native, module) {
  module.doc() = "The hotrows engine. Private: hotrows_server is its only user.";
  py::register_local_exception_translator(raise_python_class);
  py::register_local_exception<Stale>(module, "Stale");
  module.def("cuda_build", cuda_build);
  module.def("ignore_other_threads_captures", ignore_other_threads_captures);
  module.def("check_name", check_name);
  module.def("raise_table_not_found", [](const std::string& name) { throw_table_not_found(name); });
  module.attr("HEADROOM_BYTES") = kHeadroom;
  module.attr("MAX_WRITE_IDS") = WriteDedup::kMaxWriteIds;
  module.attr("SECONDS_BOUNDS") = kSecondsBounds;
  auto table = bind_tables(module);
  auto engine = bind_engine(module);
  bind_messages(module, engine);
  bind_calls(module);
  bind_lanes(module);
  bind_arrays(engine);
  bind_storage(module, engine, table);
  bind_compute(module, engine);
  bind_search(engine);
  bind_dense(module);
  bind_dlpack(module);
}

}  // namespace hotrows::bindings
