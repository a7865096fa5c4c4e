// This file binds the uses of serialised reads and writes that are not exchanges: checking one
// without running it, and applying writes for the log.
#include "base/errors.h"
#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

// Calls `Engine::validate_unsplit` on a serialised StreamRequest.
std::pair<uint64_t, bool> validate_unsplit(Engine& engine, const py::bytes& message,
                                           uint64_t client) {
  const protobuf::Bytes whole = bytes_of(message);
  py::gil_scoped_release unlocked;
  return engine.validate_unsplit(engine.parse(parse_envelope(whole), client));
}

// Returns a StreamRequest's id and whether it writes, or (0, false) if it is malformed.
std::pair<uint64_t, bool> peek(const py::bytes& message) try {
  const Envelope envelope = parse_envelope(bytes_of(message));
  return {*envelope.stream_id, envelope.writes};
} catch (const InvalidRequest&) {
  return {0, false};
}

// Applies a WriteRequest from an in-process caller, and returns its version.
uint64_t write(Engine& engine, const py::bytes& message, double timeout, bool unbounded) {
  const protobuf::Bytes whole = bytes_of(message);
  py::gil_scoped_release unlocked;
  Request request = parse_request({.body = whole, .writes = true}, SIZE_MAX);
  request.unbounded = unbounded;
  const auto job = engine.validate(std::move(request), timeout);
  engine.run(*job);
  return job->version;
}

void replay(Engine& engine, const std::vector<std::pair<uint64_t, py::bytes>>& records,
            const std::unordered_map<std::string, uint64_t>& restored_at, int log_format) {
  std::vector<std::pair<uint64_t, protobuf::Bytes>> spans;
  for (const auto& [version, message] : records) spans.emplace_back(version, bytes_of(message));
  py::gil_scoped_release unlocked;
  engine.replay(spans, restored_at, log_format);
}

}  // namespace

void bind_messages(py::module_& module, EngineClass& engine) {
  module.def("peek", peek);
  engine.def("validate_unsplit", validate_unsplit);
  engine.def("write", write).def("replay", replay);
}

}  // namespace hotrows::bindings
