// This file defines the module hotrows_server._native, and translates C++ errors to hotrows' Python
// exceptions.
#include <pybind11/pybind11.h>

#include "base/errors.h"
#include "base/stats.h"
#include "bindings/bindings.h"
#include "request/catalog.h"

namespace py = pybind11;

namespace {

void raise_in_python(const hotrows::Error& error) {
  const py::bytes encoded =
      hotrows::bindings::encode([&](auto& out) { hotrows::write_error(error, out); });
  const py::object exception =
      py::module_::import("hotrows._wire.error_codec").attr("parse_error")(encoded);
  py::set_error(py::type::of(exception), exception);
}

void raise_python_class(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const hotrows::Error& error) {
    raise_in_python(error);
  } catch (const hotrows::DeviceError& error) {
    raise_in_python(hotrows::Unavailable(hotrows::device_failed(error.what())));
  } catch (const std::bad_alloc&) {
    raise_in_python(hotrows::OutOfMemory(hotrows::kNoHostMemory));
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.doc() = "The hotrows engine. Private: hotrows_server is its only user.";
  py::register_local_exception_translator(raise_python_class);
  py::register_local_exception<hotrows::Stale>(module, "Stale");
  module.def("cuda_build", hotrows::cuda_build);
  module.def("check_name", hotrows::check_name);
  module.def("raise_table_not_found",
             [](const std::string& name) { hotrows::throw_table_not_found(name); });
  module.attr("HEADROOM_BYTES") = hotrows::kHeadroom;
  module.attr("MAX_WRITE_IDS") = hotrows::WriteDedup::kMaxWriteIds;
  module.attr("SECONDS_BOUNDS") = hotrows::kSecondsBounds;
  auto table = hotrows::bindings::bind_tables(module);
  auto engine = hotrows::bindings::bind_engine(module);
  hotrows::bindings::bind_messages(module, engine);
  hotrows::bindings::bind_lanes(module);
  hotrows::bindings::bind_arrays(engine);
  hotrows::bindings::bind_storage(module, engine, table);
  hotrows::bindings::bind_compute(module, engine);
  hotrows::bindings::bind_search(module, engine);
  hotrows::bindings::bind_dense(module);
  hotrows::bindings::bind_dlpack(module);
}
