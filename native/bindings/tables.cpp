// This file binds a table's settings and counters.
#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

py::dict counters(const TableHandle& handle) {
  const Table& table = *handle.table;
  const TableCounters& c = table.counts();
  return py::dict("size"_a = c.size.load(), "steps"_a = c.steps.load(),
                  "saturated_steps"_a = c.saturated_steps.load(), "absent"_a = c.absent.load(),
                  "cache_hits"_a = c.cache_hits.load(), "cache_misses"_a = c.cache_misses.load(),
                  "row_bytes"_a = c.row_bytes.load(), "state_bytes"_a = c.state_bytes.load(),
                  "index_bytes"_a = c.index_bytes.load(), "cache_bytes"_a = table.cache_bytes(),
                  "text_bytes"_a = table.text_bytes(), "changed_at"_a = c.changed_at.load());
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
                       size_t cache_bytes, const Init& init, const Optimizer& optimizer,
                       bool unsigned_keys) {
  return {dim,
          num_rows,
          string_keys,
          static_cast<DType>(dtype),
          on_host ? Placement::kHost : Placement::kDevice,
          cache_bytes,
          init,
          optimizer,
          unsigned_keys};
}

}  // namespace

TableClass bind_tables(py::module_& module) {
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
           "cache_bytes"_a, "init"_a, "optimizer"_a, "unsigned_keys"_a = false);

  return TableClass(module, "Table")
      .def_property(
          "stamp", [](TableHandle& handle) { return handle.table->stamp; },
          [](TableHandle& handle, uint64_t stamp) { handle.table->stamp = stamp; })
      .def_property(
          "created_at", [](TableHandle& handle) { return handle.table->created_at; },
          [](TableHandle& handle, uint64_t version) { handle.table->created_at = version; })
      // These two are read for every table at once, which would be slow through `counts`.
      .def_property_readonly(
          "changed_at",
          [](TableHandle& handle) { return handle.table->counts().changed_at.load(); })
      .def_property_readonly("text_bytes",
                             [](TableHandle& handle) { return handle.table->text_bytes(); })
      .def("counts", counters)
      .def("use_slots", [](TableHandle& handle, uint64_t count) { handle.table->use_slots(count); })
      .def("rows_by_op", rows_by_op)
      .def("freeze", [](TableHandle& handle, bool frozen) {
        handle.table->access.freezes += frozen ? 1 : -1;
      });
}

}  // namespace hotrows::bindings
