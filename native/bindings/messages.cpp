#include "bindings/bindings.h"
#include "core/errors.h"
#include "core/wire.h"

namespace hotrows::bindings {
namespace {

// Less than this is copied sooner than the GIL could be handed over and taken back.
constexpr size_t kUnlockFrom = size_t{1} << 20;

std::optional<py::gil_scoped_release> unlock_for(size_t bytes) {
  if (bytes < kUnlockFrom) return std::nullopt;
  return std::optional<py::gil_scoped_release>(std::in_place);
}

protobuf::Bytes bytes_of(const py::bytes& message) {
  return std::as_bytes(std::span(static_cast<std::string_view>(message)));
}

class JobHandle {
 public:
  JobHandle(std::shared_ptr<Engine> engine, std::unique_ptr<Job> job)
      : engine_(std::move(engine)), job_(std::move(job)) {}
  ~JobHandle() { close(); }

  Engine& engine() const { return *engine_; }
  Job& job() const { return *share(); }
  Job* for_submission() {
    submitted_ = true;
    return &job();
  }

  // What metrics call it: the kind of its ops, or "read" or "write" if they are of several.
  const char* op() const {
    const std::vector<Op>& ops = job().ops;
    const auto like_first = [&](const Op& op) { return op.kind == ops[0].kind; };
    if (!ops.empty() && std::ranges::all_of(ops, like_first))
      return kOpNames[static_cast<int>(ops[0].kind)];
    return job().kind == JobKind::kWrite ? "write" : "read";
  }

  void reserve() const {
    const auto job = share();
    py::gil_scoped_release unlocked;
    engine_->reserve(*job);
  }

  size_t reply_bytes() const {
    protobuf::Writer counter;
    write_reply(job(), std::nullopt, counter);
    return counter.size();
  }

  py::bytes reply(std::optional<uint64_t> stream_id) const {
    const auto job = share();
    engine_->collect(*job);
    protobuf::Writer counter;
    write_reply(*job, stream_id, counter);
    py::bytes reply(nullptr, counter.size());
    protobuf::Writer out(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(reply.ptr())));
    {
      const auto unlocked = unlock_for(counter.size());
      write_reply(*job, stream_id, out);
    }
    return reply;
  }

  // Takes the job out of the queue. Returns true if it is running, and is then watched.
  bool withdraw() const {
    if (!job_ || !submitted_ || job_->done) return false;
    engine_->executor().withdraw(*job_);
    return engine_->executor().watch(*job_);
  }

  // Gives back its memory and its place in the queue, which a traceback would otherwise hold.
  void close() {
    if (withdraw()) engine_->executor().wait(*job_);
    job_.reset();
  }

 private:
  // For work done without the GIL, during which another thread may close the handle.
  std::shared_ptr<Job> share() const {
    if (!job_) throw std::logic_error("the job is closed");
    return job_;
  }

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Job> job_;
  bool submitted_ = false;
};

std::unique_ptr<JobHandle> check(std::shared_ptr<Engine> engine, const py::bytes& message,
                                 size_t start, size_t size, bool writes, double timeout) {
  const protobuf::Bytes whole = bytes_of(message);
  if (start > whole.size() || size > whole.size() - start)
    throw std::out_of_range("past the message");
  const auto unlocked = unlock_for(size);
  Request request =
      parse_request(whole.subspan(start, size), writes, engine->limits().max_message_bytes);
  auto job = engine->check(std::move(request), timeout);
  return std::make_unique<JobHandle>(engine, std::move(job));
}

py::tuple open_envelope(const py::bytes& message) {
  const protobuf::Bytes whole = bytes_of(message);
  const Envelope envelope = parse_envelope(whole);
  if (!envelope.body) return py::make_tuple(envelope.id, envelope.timeout, py::none(), 0, 0);
  return py::make_tuple(envelope.id, envelope.timeout, envelope.writes,
                        envelope.body->data() - whole.data(), envelope.body->size());
}

void submit(Engine& engine, const std::vector<JobHandle*>& handles, double patience) {
  std::vector<Job*> jobs;
  for (JobHandle* handle : handles) jobs.push_back(handle->for_submission());
  py::gil_scoped_release unlocked;
  engine.executor().submit(
      jobs, std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(patience)));
}

}  // namespace

void bind_messages(py::module_& module, EngineClass& engine) {
  py::class_<JobHandle>(module, "Job")
      .def_property_readonly("op", &JobHandle::op)
      .def_property_readonly("done", [](const JobHandle& h) { return h.job().done.load(); })
      .def("reserve_quickly",
           [](const JobHandle& h) {
             if (Engine::slow_to_reserve(h.job())) return false;
             h.engine().reserve(h.job());
             return true;
           })
      .def("reserve", &JobHandle::reserve)
      .def("watch", [](const JobHandle& h) { return h.engine().executor().watch(h.job()); })
      .def("withdraw", &JobHandle::withdraw)
      .def_property_readonly("reply_bytes", &JobHandle::reply_bytes)
      .def("reply", &JobHandle::reply)
      .def("close", &JobHandle::close);
  module.def("open_envelope", open_envelope);
  engine.def("check", check).def("submit", submit);
}

}  // namespace hotrows::bindings
