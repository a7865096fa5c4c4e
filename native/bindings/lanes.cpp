// This file binds the LaneServer. Python only sets lanes up and reads their metrics.
#include "lanes/server.h"

#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

// A `LaneServerHandle` is Python's reference to a LaneServer, and keeps its final counters after
// closing.
struct LaneServerHandle {
  std::shared_ptr<SchedulerHandle> owner;
  // This changes only under the GIL, which a metrics scrape also holds.
  std::unique_ptr<lanes::LaneServer> server;
  std::vector<lanes::LaneCounters> last_counters = {};

  lanes::LaneServer& get() const {
    if (!server) throw std::logic_error("the lanes are closed");
    return *server;
  }

  void close() {
    if (server) last_counters = server->counters();
    std::unique_ptr closing = std::move(server);
    py::gil_scoped_release unlocked;
    closing.reset();
  }

  py::list counters() const {
    const auto as_dict = [](const std::map<std::string, lanes::LaneCounters::Events>& by_name) {
      py::dict all;
      for (const auto& [name, events] : by_name) {
        all[name.c_str()] = py::make_tuple(events.count, events.peer, py::bytes(events.detail));
      }
      return all;
    };
    py::list threads;
    for (const lanes::LaneCounters& counters : server ? server->counters() : last_counters) {
      py::dict durations;
      for (size_t op = 0; op < kRequestLabels.size(); ++op) {
        durations[kRequestLabels[op]] = histogram_tuple(counters.durations[op]);
      }
      const py::dict sends("read"_a = histogram_tuple(counters.sends[false]),
                           "write"_a = histogram_tuple(counters.sends[true]));
      threads.append(py::dict("durations"_a = durations, "sends"_a = sends,
                              "errors"_a = as_dict(counters.errors),
                              "disconnects"_a = as_dict(counters.disconnects)));
    }
    return threads;
  }

  // `write_denial` is a serialised Error of the class Denied.
  void listen(int fd, std::string greeting, std::string write_key, std::string read_key,
              std::string write_denial, bool for_workers,
              std::shared_ptr<lanes::TlsContext> tls) const {
    get().listen(FileDescriptor(fd, "listen"),
                 {std::move(greeting), std::move(write_key), std::move(read_key),
                  std::make_shared<Failure>(Failure{"Denied", std::move(write_denial)}),
                  for_workers, std::move(tls)});
  }
};

// Returns an uninitialised `bytes` object and a writable view of it, which must not outlive the
// object. A worker receives a reply through the view, because gRPC can send only `bytes`.
py::tuple uninitialised_bytes(size_t size) {
  py::bytes unfilled(nullptr, size);
  return py::make_tuple(unfilled,
                        py::memoryview::from_memory(PyBytes_AS_STRING(unfilled.ptr()), size));
}

}  // namespace

void bind_lanes(py::module_& module) {
  py::class_<lanes::TlsContext, std::shared_ptr<lanes::TlsContext>>(module, "TlsContext")
      .def(py::init([](const std::string& certificates, const std::string& key,
                       const std::string& client_ca) {
        return std::shared_ptr(lanes::make_tls_context(certificates, key, client_ca));
      }));
  py::class_<LaneServerHandle>(module, "LaneServer")
      .def(py::init([](std::shared_ptr<SchedulerHandle> owner, size_t threads, size_t max_lanes,
                       double send_seconds) {
             const lanes::LaneOptions options{threads, max_lanes, send_seconds};
             return LaneServerHandle{
                 owner, std::make_unique<lanes::LaneServer>(owner->scheduler, options)};
           }),
           "scheduler"_a, "threads"_a, "max_lanes"_a, "send_seconds"_a)
      .def("listen", &LaneServerHandle::listen, "fd"_a, "greeting"_a, "write_key"_a, "read_key"_a,
           "write_denial"_a, "for_workers"_a, "tls"_a)
      .def("drain", [](LaneServerHandle& handle) { handle.get().drain(); })
      .def("close", &LaneServerHandle::close)
      .def("counts", &LaneServerHandle::counters)
      .def_property_readonly("client_lanes", [](LaneServerHandle& handle) {
        return handle.server ? handle.server->client_lanes() : 0;
      });
  module.def("uninitialised_bytes", uninitialised_bytes);
  module.attr("CLIENT_ADDRESS_BYTES") = sizeof(ClientAddress);
  module.attr("LANE_FORMAT") = lanes::kFormat;
  module.attr("LANE_MAX_PARTS") = lanes::kMaxParts;
  module.def("tls_library", lanes::tls_library);
}

}  // namespace hotrows::bindings
