#include <pybind11/numpy.h>

#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

// Returns the version; the bytes of each slot; and for a keyed table, its keys and their slots.
// String keys are sorted, and are their bytes and where each ends: making them all would hold the
// GIL.
py::tuple scan(const TableHandle& handle, double timeout) {
  Table& table = *handle.table;
  auto owned = std::make_unique<TableCopy>();
  TableCopy& copy = *owned;
  {
    py::gil_scoped_release unlocked;
    copy = handle.engine->scan(table, timeout);
    if (table.settings().string_keys) sort_texts(copy);
  }
  const py::capsule owner(owned.release(), [](void* p) { delete static_cast<TableCopy*>(p); });
  const size_t stride = table.shape().row_bytes();
  const py::array_t<uint8_t> rows({copy.row_bytes / stride, stride},
                                  reinterpret_cast<const uint8_t*>(copy.rows.get()), owner);
  if (!table.keyed()) return py::make_tuple(copy.version, rows, py::none(), py::none());
  const py::array_t<uint32_t> slots(copy.slots.size(), copy.slots.data(), owner);
  if (!table.settings().string_keys) {
    const py::array_t<int64_t> keys(copy.keys.size(), copy.keys.data(), owner);
    return py::make_tuple(copy.version, rows, keys, slots);
  }
  const std::string& bytes = copy.texts.bytes();
  const auto texts = py::make_tuple(
      py::array_t<uint8_t>(bytes.size(), reinterpret_cast<const uint8_t*>(bytes.data()), owner),
      py::array_t<size_t>(copy.texts.size(), copy.texts.ends().data(), owner));
  return py::make_tuple(copy.version, rows, texts, slots);
}

py::dict counts(const TableHandle& handle) {
  using namespace py::literals;
  const Table& table = *handle.table;
  const TableCounts& c = table.counts();
  return py::dict("size"_a = c.size.load(), "steps"_a = c.steps.load(),
                  "absent"_a = c.absent.load(), "cache_hits"_a = c.cache_hits.load(),
                  "cache_misses"_a = c.cache_misses.load(), "row_bytes"_a = c.row_bytes.load(),
                  "state_bytes"_a = c.state_bytes.load(), "index_bytes"_a = c.index_bytes.load(),
                  "cache_bytes"_a = table.cache_bytes(), "text_bytes"_a = table.text_bytes());
}

py::dict rows_by_op(const TableHandle& handle) {
  py::dict rows;
  for (size_t i = 0; i < std::size(kOpNames); ++i) {
    rows[kOpNames[i]] = handle.table->counts().rows_by_op[i].load();
  }
  return rows;
}

Optimizer optimizer(int kind, double lr, float weight_decay, float eps, double lr_decay,
                    float initial_state, std::pair<double, double> betas) {
  return {static_cast<OptimizerKind>(kind),
          lr,
          lr_decay,
          betas.first,
          betas.second,
          initial_state,
          eps,
          weight_decay};
}

TableSettings settings(uint32_t dim, uint64_t num_rows, bool string_keys, int dtype, bool on_host,
                       size_t cache_bytes, const Init& init, const Optimizer& optimizer) {
  return {dim,
          num_rows,
          string_keys,
          static_cast<DType>(dtype),
          on_host ? Placement::kHost : Placement::kDevice,
          cache_bytes,
          init,
          optimizer};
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
      .def(py::init(&optimizer), "kind"_a, "lr"_a, "weight_decay"_a, "eps"_a = 0, "lr_decay"_a = 0,
           "initial_accumulator_value"_a = 0, "betas"_a = std::pair(0.0, 0.0));

  py::class_<TableSettings>(module, "TableSettings")
      .def(py::init(&settings), "dim"_a, "num_rows"_a, "string_keys"_a, "dtype"_a, "on_host"_a,
           "cache_bytes"_a, "init"_a, "optimizer"_a);

  py::class_<TableHandle>(module, "Table")
      .def("counts", counts)
      .def("rows_by_op", rows_by_op)
      .def("scan", scan, "timeout"_a);
}

}  // namespace hotrows::bindings
