#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "core/errors.h"
#include "core/text.h"
#include "cpu/memory.h"

namespace hotrows::bindings {
namespace {

// Returns the version, and the table's bytes at that version.
py::tuple scan(const TableHandle& handle, double timeout) {
  const Table& table = *handle.table;
  auto copy = std::make_unique<Memory>();
  uint64_t version;
  {
    py::gil_scoped_release unlocked;
    *copy = cpu::allocate_pages(table.row_bytes());
    if (!*copy) {
      throw OutOfMemory(text("the host has no room for a copy of table ", quote(table.name()), " (",
                             bytes_text(table.row_bytes()), "); read it in parts with lookup"));
    }
    version = handle.engine->scan(table, copy->get(), timeout);
  }
  const auto* data = reinterpret_cast<const uint8_t*>((*copy).get());
  const py::capsule owner(copy.release(), [](void* p) { delete static_cast<Memory*>(p); });
  return py::make_tuple(version, py::array_t<uint8_t>(table.row_bytes(), data, owner));
}

}  // namespace

void bind_tables(py::module_& module) {
  using namespace py::literals;
  py::class_<Init>(module, "Init")
      .def_static("zeros", [] { return Init{}; })
      .def_static("normal",
                  [](float std, uint64_t seed) { return Init{InitKind::kNormal, std, 0, 0, seed}; })
      .def_static("uniform", [](float low, float high, uint64_t seed) {
        return Init{InitKind::kUniform, 0, low, high, seed};
      });

  py::class_<Optimizer>(module, "Optimizer")
      .def_static("sgd", [](double lr) { return Optimizer{OptimizerKind::kSgd, lr}; })
      .def_static("adagrad", [](double lr, double lr_decay, float initial_state, float eps) {
        return Optimizer{OptimizerKind::kAdagrad, lr, lr_decay, initial_state, eps};
      });

  py::class_<TableHandle>(module, "Table")
      .def_property_readonly("steps", [](const TableHandle& t) { return t.table->steps(); })
      .def_property_readonly("row_bytes", [](const TableHandle& t) { return t.table->row_bytes(); })
      .def_property_readonly("state_bytes",
                             [](const TableHandle& t) { return t.table->state_bytes(); })
      .def("rows_by_op",
           [](const TableHandle& t) {
             py::dict rows;
             for (size_t i = 0; i < std::size(kOpNames); ++i)
               rows[kOpNames[i]] = t.table->rows_by_op(static_cast<OpKind>(i));
             return rows;
           })
      .def("scan", scan, "timeout"_a);
}

}  // namespace hotrows::bindings
