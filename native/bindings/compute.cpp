#include "bindings/bindings.h"
#include "core/shapes.h"
#include "core/text.h"
#include "core/wire.h"

namespace hotrows::bindings {
namespace {

// The read ops of a dense op, checked. Their rows go to memory that the caller has on the device.
struct Reads {
  std::shared_ptr<Engine> engine;
  std::unique_ptr<Job> job;

  static Reads check(std::shared_ptr<Engine> engine, Request request, double timeout) {
    request.rows_stay = true;
    py::gil_scoped_release unlocked;
    // To the engine, a single id is a list of one.
    std::vector<bool> single;
    for (OpRequest& op : request.ops)
      single.push_back(op.ids && std::exchange(op.ids->scalar, false));
    auto job = engine->check(std::move(request), timeout);
    for (size_t i = 0; i < single.size(); ++i) {
      Op& op = job->ops[i];
      if (single[i] && op.selection.count == 1) op.shape = {op.shape.back()};
    }
    return {std::move(engine), std::move(job)};
  }

  // For each op, its rows' shape and dtype.
  py::list results() const {
    py::list all;
    for (const Op& op : job->ops) all.append(py::make_tuple(op.shape, static_cast<int>(op.dtype)));
    return all;
  }

  // All that `results` has, as a key that is quick to make and to compare.
  py::bytes signature() const {
    std::vector<int64_t> numbers;
    for (const Op& op : job->ops) {
      numbers.insert(numbers.end(), {static_cast<int64_t>(op.shape.size()), int64_t(op.dtype)});
      numbers.insert(numbers.end(), op.shape.begin(), op.shape.end());
    }
    return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
  }

  // Takes the address for each op's rows, and returns the version. Nobody asks what was found.
  uint64_t run(const std::vector<uintptr_t>& addresses) {
    if (!job || addresses.size() != job->ops.size()) throw std::logic_error("the reads cannot run");
    std::vector<Destination> destinations;
    for (uintptr_t rows : addresses)
      destinations.push_back({reinterpret_cast<void*>(rows), nullptr});
    const std::unique_ptr<Job> running = std::move(job);
    py::gil_scoped_release unlocked;
    engine->run(*running, destinations);
    return running->version;
  }
};

struct Place {
  std::shared_ptr<Engine> engine;
  Admission::Place place;
};

// Of bytes, or of a view of some.
protobuf::Bytes contents(const py::buffer& message) {
  const py::buffer_info info = message.request();
  return {static_cast<const std::byte*>(info.ptr), static_cast<size_t>(info.size)};
}

// Returns a request's inputs, and its Reads if it has any. An input is None, or the number of a
// read op, or a range of them, or (dtype, shape, values). `label` takes an input's place.
template <class Parsed, class Label>
py::tuple check_inputs(std::shared_ptr<Engine> engine, const py::buffer& message, Parsed& request,
                       double timeout, Label label) {
  const protobuf::Bytes whole = contents(message);
  const size_t limit = engine->limits().max_message_bytes;
  py::list inputs;
  size_t sent = 0;
  for (Input& input : request.inputs) {
    if (const Stacked* ops = std::get_if<Stacked>(&input)) {
      const py::handle range(reinterpret_cast<PyObject*>(&PyRange_Type));
      inputs.append(range(ops->first, ops->first + ops->count));
      continue;
    }
    Tensor* array = std::get_if<Tensor>(&input);
    if (!array) {
      inputs.append(input.index() ? py::cast(std::get<size_t>(input)) : py::none());
      continue;
    }
    check_array(*array, text("the values of input ", label(inputs.size())).c_str());
    const protobuf::Bytes data = array->data;
    if ((sent += data.size()) > limit) refuse_size("request", sent, limit);
    const py::ssize_t start = data.data() - whole.data(), end = start + data.size();
    const bool in_message = !data.empty() && array->ints.empty() && array->floats.empty();
    const py::object values =
        in_message ? py::object(py::memoryview(py::object(message))[py::slice(start, end, 1)])
                   : py::bytes(reinterpret_cast<const char*>(data.data()), data.size());
    inputs.append(py::make_tuple(static_cast<int>(array->dtype), array->shape, values));
  }
  // They count against no client's share, as the work that they are for has its place already.
  std::optional<Reads> reads;
  if (!request.reads.ops.empty()) reads = Reads::check(engine, std::move(request.reads), timeout);
  return py::make_tuple(inputs, std::move(reads));
}

template <class Parse>
auto parse_with(Parse parse, const Engine& engine, const py::buffer& message) {
  const protobuf::Bytes whole = contents(message);
  const auto unlocked = unlock_for(whole.size());
  return parse(whole, engine.limits().max_message_bytes);
}

// Returns a ComputeRequest's Operator message, and then as `check_inputs`.
py::tuple check_compute(std::shared_ptr<Engine> engine, const py::buffer& message, double timeout) {
  ComputeRequest request = parse_with(parse_compute, *engine, message);
  const py::tuple checked = check_inputs(engine, message, request, timeout, std::identity());
  return py::make_tuple(py::bytes(request.op), checked[0], checked[1]);
}

// Returns a RunModelRequest's model and its inputs' names, and then as `check_inputs`.
py::tuple check_run(std::shared_ptr<Engine> engine, const py::buffer& message, double timeout) {
  RunRequest request = parse_with(parse_run, *engine, message);
  const auto label = [&](size_t at) { return quote(request.names[at]); };
  const py::tuple checked = check_inputs(engine, message, request, timeout, label);
  py::list names;
  for (std::string_view name : request.names) names.append(py::bytes(name));
  return py::make_tuple(py::bytes(request.model), names, checked[0], checked[1]);
}

// Each output is (dtype, shape, address, bytes).
py::bytes compute_reply(
    uint64_t version,
    const std::vector<std::tuple<int, std::vector<int64_t>, uintptr_t, size_t>>& described) {
  std::vector<Output> outputs;
  for (const auto& [dtype, shape, address, bytes] : described) {
    outputs.push_back({static_cast<DType>(dtype), shape, reinterpret_cast<void*>(address), bytes});
  }
  protobuf::Writer counter;
  write_outputs(version, outputs, counter);
  py::bytes reply(nullptr, counter.size());
  protobuf::Writer out(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(reply.ptr())));
  {
    const auto unlocked = unlock_for(counter.size());
    write_outputs(version, outputs, out);
  }
  return reply;
}

}  // namespace

void bind_compute(py::module_& module, EngineClass& engine) {
  py::class_<Reads>(module, "Reads")
      .def("results", &Reads::results)
      .def("signature", &Reads::signature)
      .def("work", [](Reads& reads) { return reads.job->work; })
      .def("stale", [](Reads& reads) { return reads.job && reads.job->stale(); })
      .def("run", &Reads::run)
      .def("close", [](Reads& reads) { reads.job.reset(); });
  py::class_<Place>(module, "Place").def("leave", [](Place& held) { held.place.reset(); });
  module.def("compute_reply", compute_reply);
  module.attr("MAX_INPUTS") = kMaxInputs;
  engine.def("check_compute", check_compute)
      .def("check_run", check_run)
      .def("check_reads",
           [](std::shared_ptr<Engine> e, const std::vector<py::tuple>& plans, double timeout) {
             Request request = request_of(plans, false);
             for (OpRequest& op : request.ops)
               op.ids->scalar = op.kind == OpKind::kLookup && op.ids->shape.empty();
             return Reads::check(std::move(e), std::move(request), timeout);
           })
      .def("admit", [](std::shared_ptr<Engine> e, uint64_t client, size_t bytes) {
        return Place{e, e->admission().enter(client, bytes)};
      });
}

}  // namespace hotrows::bindings
