// This file binds in-process reads and writes, whose arrays are passed by address without
// serialisation.
#include <pybind11/numpy.h>

#include "bindings/checkpoints.h"

namespace hotrows::bindings {
namespace {

// Python describes an array as (address, dtype, shape, size in bytes, whether it is on the GPU).
// For string keys, the bytes are a serialised Tensor message.
using ArrayDescription = std::tuple<uintptr_t, int, std::vector<int64_t>, size_t, bool>;

std::optional<Tensor> tensor_of(py::handle described) {
  if (described.is_none()) return std::nullopt;
  auto [address, dtype, shape, bytes, on_device] = described.cast<ArrayDescription>();
  Tensor tensor;
  tensor.dtype = static_cast<DType>(dtype);
  tensor.shape = std::move(shape);
  tensor.data = {reinterpret_cast<const std::byte*>(address), bytes};
  tensor.on_device = on_device;
  if (tensor.dtype == DType::kString)
    tensor.strings = parse_strings(std::exchange(tensor.data, {}));
  return tensor;
}

// Takes ids straight from a NumPy array, which must be contiguous and 64-bit. Building an
// ArrayDescription in Python would take longer than a small lookup does.
Tensor ids_of(const py::array& array) {
  Tensor tensor;
  tensor.dtype = array.dtype().kind() == 'u' ? DType::kUInt64 : DType::kInt64;
  tensor.shape.assign(array.shape(), array.shape() + array.ndim());
  tensor.data = {static_cast<const std::byte*>(array.data()), static_cast<size_t>(array.nbytes())};
  return tensor;
}

// Converts one of the SDK's Plan tuples. The constants are the positions of its fields, and must
// match the class in client/hotrows/_common/planning/plan.py.
OpRequest op_of(const py::tuple& plan) {
  constexpr size_t kKind = 0, kTable = 1, kIds = 2, kValues = 3, kLengths = 4, kOffsets = 5,
                   kWeights = 6, kMode = 7, kMissing = 8, kDtype = 9, kPaddingId = 10, kLr = 11,
                   kTables = 14;
  OpRequest op;
  const py::handle ids = plan[kIds];
  op.kind = static_cast<OpKind>(plan[kKind].cast<int>());
  if (plan[kTables].is_none()) {
    op.table = plan[kTable].cast<std::string>();
  } else {
    op.features.emplace().tables = plan[kTables].cast<std::vector<std::string>>();
  }
  op.ids = PyTuple_Check(ids.ptr()) ? tensor_of(ids) : ids_of(ids.cast<py::array>());
  op.values = tensor_of(plan[kValues]);
  op.lengths = tensor_of(plan[kLengths]);
  op.offsets = tensor_of(plan[kOffsets]);
  op.weights = tensor_of(plan[kWeights]);
  op.pooled = !plan[kMode].is_none();
  if (op.pooled) op.mode = static_cast<PoolingMode>(plan[kMode].cast<int>());
  op.missing = static_cast<Missing>(plan[kMissing].cast<int>());
  op.dtype = static_cast<DType>(plan[kDtype].cast<int>());
  if (py::isinstance<py::bytes>(plan[kPaddingId])) {
    op.padding_key = plan[kPaddingId].cast<std::string>();
  } else {
    op.padding_id = plan[kPaddingId].cast<std::optional<int64_t>>();
  }
  op.lr = plan[kLr].cast<std::optional<double>>();
  return op;
}

// Runs a read or a write, and returns its version. For each read op in turn, it calls
// `allocate(shape, dtype, needs_found)`, which returns the addresses for the rows and for the
// `found` flags.
uint64_t run(Engine& engine, const std::vector<py::tuple>& plans, bool writes, double timeout,
             const py::object& allocate, std::string write_id) {
  Request request = request_of(plans, writes);
  request.write_id = std::move(write_id);
  std::unique_ptr<Job> job;
  {
    py::gil_scoped_release unlocked;
    job = engine.validate(std::move(request), timeout);
  }
  std::vector<Destination> destinations;
  for (size_t i = 0; !writes && i < job->groups.size(); ++i) {
    const Op& op = job->groups[i].first();
    const auto [rows, found] = allocate(op.shape, static_cast<int>(op.dtype), op.reports_found)
                                   .cast<std::pair<uintptr_t, uintptr_t>>();
    destinations.push_back({reinterpret_cast<void*>(rows), reinterpret_cast<uint8_t*>(found)});
  }
  if (job->sliced) {
    until_interrupted(
        [&](const Checkpoint& checkpoint) { engine.run(*job, destinations, checkpoint); });
  } else {
    unlocked([&] { engine.run(*job, destinations); });
  }
  return job->version;
}

}  // namespace

Request request_of(const std::vector<py::tuple>& plans, bool writes) {
  Request request{writes};
  request.ops.reserve(plans.size());
  for (const py::tuple& plan : plans) request.ops.push_back(op_of(plan));
  return request;
}

void bind_arrays(EngineClass& engine) {
  engine.def("run", run)
      .def("put_in_draft", [](Engine& e, TableHandle& handle, const py::tuple& put) {
        Request request = request_of({put}, true);
        py::gil_scoped_release unlocked;
        e.write_draft(std::move(request), handle.table);
      });
}

}  // namespace hotrows::bindings
