// This file binds reads and writes that arrive as serialised messages, from gRPC or from the log.
#include "base/errors.h"
#include "bindings/bindings.h"

namespace hotrows::bindings {
namespace {

// A `JobHandle` is Python's reference to a job, from validation until the reply has been sent.
// Calls from Python are expensive, so each method does as much as it can.
class JobHandle {
 public:
  JobHandle(std::shared_ptr<Engine> engine, std::unique_ptr<Job> job,
            std::optional<uint64_t> stream_id, const py::bytes& message)
      : engine_(std::move(engine)), job_(std::move(job)), stream_id_(stream_id) {
    if (job_->record.data()) message_ = message;
  }
  ~JobHandle() {
    if (!try_close()) engine_->executor().wait(*job_);
  }

  bool done() const { return share()->done; }
  double seconds_left() const { return to_seconds(share()->deadline - Clock::now()); }
  Job* for_submission() {
    submitted_ = true;
    return share().get();
  }

  void reserve() const {
    const auto job = share();
    py::gil_scoped_release unlocked;
    engine_->reserve(*job);
  }

  // Arranges for the engine's `finished_fd` to be signalled when the job is done. Returns false if
  // it is already done.
  bool watch() const { return engine_->executor().watch(*share(), engine_->finished_fd()); }

  // Returns the serialised reply, or throws the job's error. Returns None if the job is not done or
  // the reply is larger than `max_bytes`.
  py::object reply(size_t max_bytes) const {
    const auto job = share();
    if (!job->done) return py::none();
    engine_->collect(*job);
    const auto write = [&](protobuf::Writer& out) { write_reply(*job, stream_id_, out); };
    const size_t size = protobuf::encoded_size(write);
    if (size > max_bytes) return py::none();
    return encode(write, size);
  }

  // Frees the job's memory once its reply has been serialised, but keeps its queue slot.
  void shrink() {
    queue_slot_ = std::move(share()->queue_slot);
    job_.reset();
    message_ = {};
  }

  // Withdraws the job and frees its memory, which a Python traceback could otherwise keep alive. If
  // the job is still running, this watches it instead and returns false.
  bool try_close() {
    if (job_ && submitted_ && !job_->done) {
      engine_->executor().withdraw(*job_);
      if (watch()) return false;
    }
    job_.reset();
    queue_slot_.reset();
    message_ = {};
    return true;
  }

 private:
  // Returns a reference that stays valid without the GIL, when another thread may close the handle.
  std::shared_ptr<Job> share() const {
    if (!job_) throw std::logic_error("the job is closed");
    return job_;
  }

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Job> job_;
  py::object message_;  // This keeps a write's message alive until it has been logged.
  AdmissionControl::QueueSlot queue_slot_;
  std::optional<uint64_t> stream_id_;
  bool submitted_ = false;
};

// Validates a ReadRequest or a WriteRequest or, if `writes` is None, a StreamRequest. Returns the
// job, its op label for metrics, whether it writes, and whether `reserve` has already been done.
py::tuple validate(std::shared_ptr<Engine> engine, const py::bytes& message,
                   std::optional<bool> writes, double timeout, uint64_t client) {
  const protobuf::Bytes whole = bytes_of(message);
  Envelope envelope{whole, writes.value_or(false)};
  std::unique_ptr<Job> job;
  bool reserved;
  {
    const auto unlocked = unlock_for(whole.size());
    if (!writes) envelope = parse_envelope(whole);
    job = engine->validate(engine->parse(envelope, client), std::min(envelope.timeout, timeout));
    reserved = !Engine::slow_to_reserve(*job);
    if (reserved) engine->reserve(*job);
  }
  const char* name = kOpLabels[op_label(job->op_kind(), envelope.writes)];
  return py::make_tuple(
      std::make_unique<JobHandle>(engine, std::move(job), envelope.stream_id, message), name,
      envelope.writes, reserved);
}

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

// If a StreamRequest holds a RunModelRequest, returns the stream id, the timeout and a view of the
// inner message. Otherwise it returns None.
py::object peek_run(const py::bytes& message) try {
  const protobuf::Bytes whole = bytes_of(message);
  const Envelope envelope = parse_envelope(whole);
  if (!envelope.run) return py::none();
  const py::ssize_t start = envelope.run->data() - whole.data(), end = start + envelope.run->size();
  return py::make_tuple(*envelope.stream_id, envelope.timeout,
                        py::memoryview(message)[py::slice(start, end, 1)]);
} catch (const InvalidRequest&) {
  return py::none();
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

void submit(Engine& engine, const std::vector<JobHandle*>& handles, double time_budget) {
  std::vector<Job*> jobs;
  for (JobHandle* handle : handles) jobs.push_back(handle->for_submission());
  py::gil_scoped_release unlocked;
  engine.executor().submit(jobs, from_seconds(time_budget));
}

}  // namespace

void bind_messages(py::module_& module, EngineClass& engine) {
  py::class_<JobHandle>(module, "Job")
      .def_property_readonly("done", &JobHandle::done)
      .def_property_readonly("seconds_left", &JobHandle::seconds_left)
      .def("reserve", &JobHandle::reserve)
      .def("watch", &JobHandle::watch)
      .def("reply", &JobHandle::reply)
      .def("shrink", &JobHandle::shrink)
      .def("try_close", &JobHandle::try_close);
  module.def("peek", peek);
  module.def("peek_run", peek_run);
  engine.def("validate_unsplit", validate_unsplit);
  engine.def("validate", validate).def("submit", submit).def("write", write).def("replay", replay);
}

}  // namespace hotrows::bindings
