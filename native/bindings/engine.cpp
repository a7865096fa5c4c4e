// This file binds the Engine: its creation, its status, its tables and its write barrier.
#include <unistd.h>

#include "bindings/checkpoints.h"

namespace hotrows::bindings {
namespace {

std::shared_ptr<Engine> open_engine(std::optional<int> gpu, size_t max_message_bytes,
                                    size_t max_queue, double write_id_seconds) {
  py::gil_scoped_release unlocked;
  auto* engine = new Engine(gpu ? make_cuda_backend(*gpu) : make_cpu_backend(),
                            {max_message_bytes, max_queue, write_id_seconds});
  // A forked child must not destroy the engine. It has none of the engine's threads, and would wait
  // forever to join them.
  return {engine, [owner = getpid()](Engine* e) {
            if (getpid() == owner) delete e;
          }};
}

// Creates a table, which no request can find until `switch_tables` puts it in the catalog. If that
// takes long, `check` is called from time to time, and may raise an exception to stop it.
std::unique_ptr<TableHandle> make_table(std::shared_ptr<Engine> engine, const std::string& name,
                                        TableSettings settings, const py::object& check) {
  settings.shard = engine->shard;
  auto handle = std::make_unique<TableHandle>();
  handle->engine = engine;
  const Checkpoint checkpoint = with_gil([&] {
    if (!check.is_none()) check();
  });
  handle->table = unlocked(
      [&] { return std::make_shared<Table>(engine->backend(), name, settings, checkpoint); });
  return handle;
}

void switch_tables(Engine& engine, const std::map<std::string, TableHandle*>& handles,
                   uint64_t version) {
  py::gil_scoped_release unlocked;
  TableChanges changes;
  for (const auto& [name, handle] : handles) changes[name] = handle ? handle->table : nullptr;
  engine.executor().switch_tables(engine.catalog(), changes, version);
}

std::pair<size_t, size_t> load_tuple(AdmissionControl::Load load) {
  return {load.jobs, load.bytes};
}

py::dict stats(Engine& engine, bool writes) {
  const ExecutorStats stats = engine.executor().stats(writes ? JobKind::kWrite : JobKind::kRead);
  return py::dict("queue_seconds"_a = histogram_tuple(stats.queue_seconds),
                  "device_seconds"_a = histogram_tuple(stats.device_seconds),
                  "batch_requests"_a = histogram_tuple(stats.batch_requests));
}

}  // namespace

EngineClass bind_engine(py::module_& module) {
  return EngineClass(module, "Engine")
      .def(py::init(&open_engine), "gpu"_a, "max_message_bytes"_a, "max_queue"_a,
           "write_id_seconds"_a)
      .def_property_readonly("device", [](Engine& e) { return e.backend().device(); })
      .def_property_readonly("device_name", [](Engine& e) { return e.backend().device_name(); })
      .def_property_readonly("device_uuid", [](Engine& e) { return e.backend().device_uuid(); })
      .def_property_readonly("max_message_bytes",
                             [](Engine& e) { return e.limits().max_message_bytes; })
      .def_property_readonly("version", [](Engine& e) { return e.executor().version(); })
      .def_property_readonly("epoch", [](Engine& e) { return e.write_dedup().epoch(); })
      .def_property_readonly("repeated_writes",
                             [](Engine& e) { return e.write_dedup().duplicates(); })
      .def_property(
          "shard", [](Engine& e) { return std::pair(e.shard.index, e.shard.count); },
          [](Engine& e, std::pair<uint32_t, uint32_t> identity) {
            e.shard = {identity.first, identity.second};
          })
      .def_property_readonly("misrouted", &Engine::misrouted)
      .def_property_readonly("finished_fd", &Engine::finished_fd)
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
      .def_property_readonly("queue_load",
                             [](Engine& e) { return load_tuple(e.admission().load()); })
      .def_property_readonly("queue_limit",
                             [](Engine& e) { return load_tuple(e.admission().limit()); })
      .def_property_readonly("staging_bytes", [](Engine& e) { return e.staging().bytes(); })
      .def("failure", &Engine::failure, Unlocked())
      .def("stats", stats, "writes"_a)
      .def("make_table", make_table, "name"_a, "settings"_a, "check"_a = py::none())
      .def("switch_tables", switch_tables)
      .def("begin_write_barrier", &Engine::begin_write_barrier, "timeout"_a, Unlocked())
      .def("stop_growing", [](Engine& e) { e.executor().stop_growing(); })
      .def("end_write_barrier", [](Engine& e) { e.executor().end_write_barrier(); });
}

}  // namespace hotrows::bindings
