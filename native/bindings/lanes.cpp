// This file binds the LaneServer. Python only sets lanes up and reads their metrics.
#include "lanes/server.h"

#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

// A `LaneServerHandle` is Python's reference to a LaneServer, and keeps its final counters after
// closing.
struct LaneServerHandle {
  std::shared_ptr<Engine> engine;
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
    py::list threads;
    for (const lanes::LaneCounters& counters : server ? server->counters() : last_counters) {
      py::dict durations, disconnects;
      for (size_t op = 0; op < kOpLabels.size(); ++op) {
        durations[kOpLabels[op]] = histogram_tuple(counters.durations[op]);
      }
      for (const auto& [reason, entry] : counters.disconnects) {
        disconnects[reason.c_str()] = py::make_tuple(entry.count, entry.last);
      }
      threads.append(py::dict("durations"_a = durations,
                              "sends"_a = histogram_tuple(counters.sends),
                              "errors"_a = counters.errors, "cuts"_a = disconnects,
                              "too_large"_a = counters.too_large));
    }
    return threads;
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
  py::class_<LaneServerHandle>(module, "LaneServer")
      .def(py::init([](std::shared_ptr<Engine> engine, size_t threads, size_t max_lanes,
                       double send_seconds) {
             const lanes::LaneOptions options{threads, max_lanes, send_seconds};
             return LaneServerHandle{engine, std::make_unique<lanes::LaneServer>(*engine, options)};
           }),
           "engine"_a, "threads"_a, "max_lanes"_a, "send_seconds"_a)
      .def(
          "listen",
          [](LaneServerHandle& handle, int fd, std::string greeting, std::string key,
             bool for_workers, size_t largest_request) {
            handle.get().listen(FileDescriptor(fd, "listen"), {std::move(greeting), std::move(key),
                                                               for_workers, largest_request});
          },
          "fd"_a, "greeting"_a, "key"_a, "for_workers"_a, "largest_request"_a)
      .def("drain", [](LaneServerHandle& handle) { handle.get().drain(); })
      .def("close", &LaneServerHandle::close)
      .def("counts", &LaneServerHandle::counters)
      .def_property_readonly("client_lanes", [](LaneServerHandle& handle) {
        return handle.server ? handle.server->client_lanes() : 0;
      });
  module.def("uninitialised_bytes", uninitialised_bytes);
  module.attr("LANE_FORMAT") = lanes::kFormat;
  module.attr("LANE_REQUEST_BYTES") = lanes::kLargestRequest;
  module.attr("LANE_REPLY_BYTES") = lanes::kLargestReply;
  module.attr("OP_LABELS") = kOpLabels;
}

}  // namespace hotrows::bindings
