// This file binds the engine's part in dense ops and model runs: parsing their messages and
// running their read ops.
#include "base/format.h"
#include "bindings/bindings.h"
#include "dense/cancellation.h"
#include "engine/input_reads.h"
#include "request/validate.h"
#include "request/validate_shapes.h"

namespace hotrows::bindings {
namespace {

InputReads validate_reads(std::shared_ptr<Engine> engine, Request request, double timeout,
                          bool may_defer) {
  py::gil_scoped_release unlocked;
  return {std::move(engine), std::move(request), timeout, may_defer};
}

// Returns the shape and dtype of each op's rows.
py::list results_of(const InputReads& reads) {
  py::list all;
  for (const auto& op : reads.results())
    all.append(py::make_tuple(op.shape, static_cast<int>(op.dtype)));
  return all;
}

// Returns the same shapes and dtypes as a cache key that is fast to build and compare.
py::bytes signature_of(const InputReads& reads) {
  std::vector<int64_t> numbers;
  for (const auto& op : reads.results()) {
    numbers.insert(numbers.end(), {static_cast<int64_t>(op.shape.size()), int64_t(op.dtype)});
    numbers.insert(numbers.end(), op.shape.begin(), op.shape.end());
  }
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
}

// Returns the contents of an array of bytes.
protobuf::Bytes contents(const py::buffer& message) {
  const py::buffer_info info = message.request();
  return {static_cast<const std::byte*>(info.ptr), static_cast<size_t>(info.size)};
}

// Validates a request's inputs. Returns a list of them, and an InputReads if there are read ops.
// Each input is None, the index of a read op, a range of such indices, or (dtype, shape, values).
// `label` gives the name of the input at a position, for error messages.
template <class Parsed, class Label>
auto validate_inputs(std::shared_ptr<Engine> engine, const py::buffer& message, Parsed& request,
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
    check_array(*array, ("the values of input " + label(inputs.size())).c_str());
    const protobuf::Bytes data = array->data;
    if ((sent += data.size()) > limit) reject_size("request", sent, limit);
    const py::ssize_t start = data.data() - whole.data(), end = start + data.size();
    const bool in_message = !data.empty() && array->ints.empty() && array->floats.empty();
    const py::object values =
        in_message ? py::object(py::memoryview(py::object(message))[py::slice(start, end, 1)])
                   : py::bytes(reinterpret_cast<const char*>(data.data()), data.size());
    inputs.append(py::make_tuple(static_cast<int>(array->dtype), array->shape, values));
  }
  // The reads do not count against the client's share, because their request already has a queue
  // slot.
  std::optional<InputReads> reads;
  if (!request.reads.ops.empty())
    reads = validate_reads(engine, std::move(request.reads), timeout,
                           std::is_same_v<Parsed, RunRequest>);
  return std::pair(inputs, std::move(reads));
}

template <class Parse>
auto parse_with(Parse parse, const Engine& engine, const py::buffer& message) {
  const protobuf::Bytes whole = contents(message);
  const auto unlocked = unlock_for(whole.size());
  return parse(whole, engine.limits().max_message_bytes);
}

// Returns a ComputeRequest's serialised Operator, followed by the results of `validate_inputs`.
py::tuple validate_compute(std::shared_ptr<Engine> engine, const py::buffer& message,
                           double timeout) {
  ComputeRequest request = parse_with(parse_compute, *engine, message);
  const auto label = [](size_t at) { return std::to_string(at); };
  auto [inputs, reads] = validate_inputs(engine, message, request, timeout, label);
  return py::make_tuple(py::bytes(request.op), inputs, std::move(reads));
}

// Returns a RunModelRequest's model name and input names, followed by the results of
// `validate_inputs`.
py::tuple validate_run(std::shared_ptr<Engine> engine, const py::buffer& message, double timeout) {
  RunRequest request = parse_with(parse_run, *engine, message);
  const auto label = [&](size_t at) { return quote(request.names[at]); };
  auto [inputs, reads] = validate_inputs(engine, message, request, timeout, label);
  py::list names;
  for (std::string_view name : request.names) names.append(py::bytes(name));
  return py::make_tuple(py::bytes(request.model), names, inputs, std::move(reads));
}

}  // namespace

void bind_compute(py::module_& module, EngineClass& engine) {
  py::class_<InputReads>(module, "Reads")
      .def("results", results_of)
      .def("signature", signature_of)
      .def("values", &InputReads::values)
      .def("table_name", &InputReads::table_name)
      .def("stale", &InputReads::stale)
      .def(
          "run",
          [](InputReads& reads, const std::vector<uintptr_t>& addresses) {
            return reads.run(addresses, dense::check_cancelled);
          },
          Unlocked())
      .def("close", &InputReads::close);
  module.attr("MAX_INPUTS") = kMaxInputs;
  engine.def("validate_compute", validate_compute)
      .def("validate_run", validate_run)
      .def("validate_reads", [](std::shared_ptr<Engine> e, const std::vector<py::tuple>& plans,
                                double timeout, bool may_defer) {
        Request request = request_of(plans, false);
        for (OpRequest& op : request.ops)
          op.ids->scalar = op.kind == OpKind::kLookup && op.ids->shape.empty();
        return validate_reads(std::move(e), std::move(request), timeout, may_defer);
      });
}

}  // namespace hotrows::bindings
