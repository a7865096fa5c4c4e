#include "calls/exchange.h"

#include "wire/fields.h"

namespace hotrows {
namespace {

constexpr size_t kSlowToValidate = size_t{512} << 10;

Method method_in(const Envelope& envelope) {
  return envelope.run ? Method::kRunModel : envelope.writes ? Method::kWrite : Method::kRead;
}

}  // namespace

Exchange::Exchange(Scheduler& scheduler, Message request, std::shared_ptr<RequestTrace> trace)
    : scheduler_(scheduler),
      trace_(std::move(trace)),
      request_(std::move(request)),
      writes_(request_.method == Method::kWrite) {}

bool Exchange::slow_to_validate() const {
  // A task is parsed and validated by the thread that runs it.
  return !is_task(request_.method) && request_.bytes.size() >= kSlowToValidate;
}

void Exchange::validate() {
  if (failure_) return;
  request_.queue_slot.reset();
  auto failure = failure_of([&] {
    if (request_.method != Method::kStream)
      return start(request_.method, {request_.bytes, writes_});
    const Envelope envelope = parse_envelope(request_.bytes);
    start(method_in(envelope), envelope);
  });
  if (failure) reject(std::move(*failure));
}

void Exchange::start(Method method, const Envelope& envelope) {
  stream_id_ = envelope.stream_id;
  trace_->label = label_of(method);
  writes_ = envelope.writes;
  if (!(envelope.timeout > 0)) {
    throw InvalidRequest(concat("timeout must be at least 0 seconds, not ", envelope.timeout));
  }
  // A later attempt keeps the deadline of the first.
  request_.deadline = std::min(request_.deadline, deadline_after(envelope.timeout));
  Engine& engine = scheduler_.engine();
  if (is_task(method)) {
    task_.reset(new Task{request_, envelope.run.value_or(request_.bytes), method, request_.deadline,
                         engine.admission().acquire(request_.client, request_.bytes.size())});
    return;
  }
  Request request = engine.parse(envelope, request_.client);
  request.staged = request_.staged;
  job_ = engine.validate(std::move(request), INFINITY);
  job_->deadline = request_.deadline;
  trace_->label = op_label(job_->op_kind(), writes_);
}

void Exchange::reserve() {
  if (!job_) return;
  if (auto failure = failure_of([&] { scheduler_.engine().reserve(*job_); }))
    reject(std::move(*failure));
}

void Exchange::reject(Failure failure) {
  failure_ = std::move(failure);
  update_trace();
  trace_->error = failure_->name;
  if (trace_->times.finished == Clock::time_point()) trace_->times.finished = Clock::now();
  job_.reset();
  task_.reset();
  request_.queue_slot.reset();
}

void Exchange::submit(std::span<Exchange* const> exchanges, Clock::duration time_budget) {
  std::vector<Job*> jobs;
  for (Exchange* each : exchanges) {
    if (each->job_) jobs.push_back(each->job_.get());
    if (each->task_) each->scheduler_.queue_for(*each->task_).submit(*each->task_);
  }
  if (!jobs.empty()) exchanges[0]->scheduler_.engine().executor().submit(jobs, time_budget);
}

bool Exchange::watch(int event_fd) {
  if (job_) return scheduler_.engine().executor().watch(*job_, event_fd);
  return task_ && scheduler_.queue_for(*task_).watch(*task_, event_fd);
}

void Exchange::withdraw() {
  if (job_) scheduler_.engine().executor().withdraw(*job_);
  if (task_) scheduler_.queue_for(*task_).withdraw(*task_);
}

void Exchange::wait() {
  if (job_) scheduler_.engine().executor().wait(*job_);
  if (task_) scheduler_.queue_for(*task_).wait(*task_);
}

bool Exchange::collect() try {
  auto failure = task_ ? std::move(task_->failure) : std::nullopt;
  if (job_) failure = failure_of([&] { scheduler_.engine().collect(*job_); });
  if (failure) reject(std::move(*failure));
  update_trace();
  return true;
} catch (const Stale&) {
  // The next attempt's time in the queue continues this one's.
  if (trace_->times.submitted == Clock::time_point())
    trace_->times.submitted = job_->times.submitted;
  job_.reset();
  return false;
}

// Gives the trace the times of a request that is over. It also gives up the request's bytes, which
// need not stay in memory while a slow client reads the reply.
void Exchange::update_trace() {
  if (job_ || task_) {
    const auto first_submitted = trace_->times.submitted;
    trace_->times = job_ ? job_->times : task_->times;
    if (first_submitted != Clock::time_point()) trace_->times.submitted = first_submitted;
  }
  if (request_.owner) trace_->take_message(request_.bytes, std::move(request_.owner));
}

void Exchange::write_reply(protobuf::Writer& out) const {
  if (failure_) return out.raw(failure_->encoded.data(), failure_->encoded.size());
  if (job_) return hotrows::write_reply(*job_, stream_id_, out);
  if (!stream_id_) return out.raw(task_->reply.get(), task_->reply_bytes);
  out.varint(field::kStreamId, *stream_id_);
  out.bytes(field::kStreamRunModel, task_->reply.get(), task_->reply_bytes);
}

void Exchange::write_short_reply(protobuf::Writer& out) const {
  if (!job_) return write_reply(out);
  if (!writes_) write_rows(*job_, out);
}

AdmissionControl::QueueSlot Exchange::take_queue_slot() {
  if (job_) return std::move(job_->queue_slot);
  return task_ ? std::move(task_->queue_slot) : AdmissionControl::QueueSlot();
}

}  // namespace hotrows
