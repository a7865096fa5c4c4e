#include "lanes/server.h"

#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

struct LanesHandle {
  std::shared_ptr<Engine> engine;
  std::unique_ptr<lanes::Lanes> open;  // Changed under the GIL, which a scrape holds.
  std::vector<lanes::Counts> last_counts = {};

  lanes::Lanes& get() const {
    if (!open) throw std::logic_error("the lanes are closed");
    return *open;
  }

  void close() {
    if (open) last_counts = open->counts();
    std::unique_ptr closing = std::move(open);
    py::gil_scoped_release unlocked;
    closing.reset();
  }

  py::list counts() const {
    using namespace py::literals;
    py::list threads;
    for (const lanes::Counts& counts : open ? open->counts() : last_counts) {
      py::dict durations, cuts;
      for (size_t op = 0; op < kOpLabels.size(); ++op) {
        durations[kOpLabels[op]] = plain_histogram(counts.durations[op]);
      }
      for (const auto& [reason, cut] : counts.cuts) {
        cuts[reason.c_str()] = py::make_tuple(cut.count, cut.last);
      }
      threads.append(py::dict("durations"_a = durations, "sends"_a = plain_histogram(counts.sends),
                              "errors"_a = counts.errors, "cuts"_a = cuts,
                              "too_large"_a = counts.too_large));
    }
    return threads;
  }
};

// For a worker to receive a reply into, since gRPC sends nothing but `bytes`. The view must not
// outlive them.
py::tuple unfilled_bytes(size_t size) {
  py::bytes unfilled(nullptr, size);
  return py::make_tuple(unfilled,
                        py::memoryview::from_memory(PyBytes_AS_STRING(unfilled.ptr()), size));
}

}  // namespace

void bind_lanes(py::module_& module) {
  using namespace py::literals;
  py::class_<LanesHandle>(module, "Lanes")
      .def(py::init([](std::shared_ptr<Engine> engine, size_t threads, size_t most_lanes,
                       double send_seconds) {
             const lanes::Options options{threads, most_lanes, send_seconds};
             return LanesHandle{engine, std::make_unique<lanes::Lanes>(*engine, options)};
           }),
           "engine"_a, "threads"_a, "most_lanes"_a, "send_seconds"_a)
      .def(
          "listen",
          [](LanesHandle& handle, int fd, std::string greeting, std::string key, bool for_workers,
             size_t largest_request) {
            handle.get().listen(Descriptor(fd, "listen"), {std::move(greeting), std::move(key),
                                                           for_workers, largest_request});
          },
          "fd"_a, "greeting"_a, "key"_a, "for_workers"_a, "largest_request"_a)
      .def("drain", [](LanesHandle& handle) { handle.get().drain(); })
      .def("close", &LanesHandle::close)
      .def("counts", &LanesHandle::counts)
      .def_property_readonly("client_lanes", [](LanesHandle& handle) {
        return handle.open ? handle.open->client_lanes() : 0;
      });
  module.def("unfilled_bytes", unfilled_bytes);
  module.attr("LANE_FORMAT") = lanes::kFormat;
  module.attr("LANE_REQUEST_BYTES") = lanes::kLargestRequest;
  module.attr("LANE_REPLY_BYTES") = lanes::kLargestReply;
  module.attr("OP_LABELS") = kOpLabels;
}

}  // namespace hotrows::bindings
