#include <unistd.h>

#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

std::shared_ptr<Engine> open_engine(std::optional<int> gpu, size_t max_message_bytes,
                                    size_t max_queue, double write_id_seconds) {
  py::gil_scoped_release unlocked;
  auto* engine = new Engine(gpu ? make_cuda_backend(*gpu) : make_cpu_backend(),
                            {max_message_bytes, max_queue, write_id_seconds});
  // A forked child has none of the engine's threads, and would wait for them for ever.
  return {engine, [owner = getpid()](Engine* e) {
            if (getpid() == owner) delete e;
          }};
}

TableHandle create_table(std::shared_ptr<Engine> engine, const std::string& name,
                         const TableSettings& settings) {
  auto table = std::make_shared<Table>(engine->backend(), name, settings);
  engine->catalog().add(table);
  return {engine, table};
}

std::pair<size_t, size_t> plain(Admission::Load load) { return {load.jobs, load.bytes}; }

py::dict stats(Engine& engine, bool writes) {
  const Stats stats = engine.executor().stats(writes ? JobKind::kWrite : JobKind::kRead);
  const auto plain = [](const Histogram& h) {
    return py::make_tuple(std::vector(h.bounds.begin(), h.bounds.end()), h.counts, h.sum);
  };
  using namespace py::literals;
  return py::dict("queue_seconds"_a = plain(stats.queue_seconds),
                  "device_seconds"_a = plain(stats.device_seconds),
                  "batch_requests"_a = plain(stats.batch_requests));
}

}  // namespace

EngineClass bind_engine(py::module_& module) {
  using namespace py::literals;
  return EngineClass(module, "Engine")
      .def(py::init(&open_engine), "gpu"_a, "max_message_bytes"_a, "max_queue"_a,
           "write_id_seconds"_a)
      .def_property_readonly("device", [](Engine& e) { return e.backend().device(); })
      .def_property_readonly("device_name", [](Engine& e) { return e.backend().device_name(); })
      .def_property_readonly("device_uuid", [](Engine& e) { return e.backend().device_uuid(); })
      .def_property_readonly("max_message_bytes",
                             [](Engine& e) { return e.limits().max_message_bytes; })
      .def_property_readonly("version", [](Engine& e) { return e.executor().version(); })
      .def_property_readonly("epoch", [](Engine& e) { return e.ledger().epoch(); })
      .def_property_readonly("repeated_writes", [](Engine& e) { return e.ledger().repeats(); })
      .def_property_readonly("finished_fd", [](Engine& e) { return e.executor().finished_fd(); })
      .def_property_readonly("queued", [](Engine& e) { return e.executor().queued(); })
      .def(
          "memory",
          [](Engine& e) {
            const DeviceMemory memory = e.backend().memory();
            return std::pair(memory.free, memory.total);
          },
          Unlocked())
      .def(
          "limit_memory",
          [](Engine& e, size_t limit, size_t taken) { e.backend().limit_memory(limit, taken); },
          Unlocked())
      .def_property_readonly("queue_load", [](Engine& e) { return plain(e.admission().load()); })
      .def_property_readonly("queue_limit", [](Engine& e) { return plain(e.admission().limit()); })
      .def("failure", &Engine::failure, Unlocked())
      .def("stats", stats, "writes"_a)
      .def("create_table", create_table, Unlocked())
      .def(
          "drop_table", [](Engine& e, const std::string& name) { e.catalog().remove(name); },
          Unlocked())
      .def("hold_writes", &Engine::hold_writes, "timeout"_a, Unlocked())
      .def("release_writes", [](Engine& e) { e.executor().release_writes(); });
}

}  // namespace hotrows::bindings
