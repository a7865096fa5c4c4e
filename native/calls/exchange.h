// This file takes a serialised request of any kind to its serialised reply. Every request of the
// data path goes through it, whether it came by gRPC, by a lane or from a worker.
#pragma once

#include "calls/scheduler.h"

namespace hotrows {

// An `Exchange` is one request and its reply. A transport calls `validate`, `reserve` and `submit`,
// and then `collect` once the exchange is done. An error in any step becomes the reply. The methods
// never wait, so that each transport can wait in its own way.
//
// The exchange keeps the request's queue slot until it is destroyed, which the transport does after
// it has sent the reply. An exchange that was submitted must be done before it is destroyed.
class Exchange {
 public:
  Exchange(Scheduler& scheduler, Message request, std::shared_ptr<RequestTrace> trace);
  ~Exchange() { update_trace(); }

  // The `slow_to_` methods say whether the step may be slow. The transport then runs it on another
  // thread.
  bool slow_to_validate() const;
  void validate();
  bool slow_to_reserve() const { return job_ && Engine::slow_to_reserve(*job_); }
  void reserve();
  // Fails the request without running it.
  void reject(Failure failure);

  // Submits exchanges that belong to one Scheduler. Their reads and writes go to the Executor
  // together, which the caller drives for up to `time_budget`.
  static void submit(std::span<Exchange* const> exchanges, Clock::duration time_budget);
  bool runs_in_executor() const { return job_ != nullptr; }
  bool done() const { return job_ ? job_->done.load() : !task_ || task_->done; }
  // Arranges for `event_fd` to be signalled when the exchange is done. Returns false if it is
  // already done.
  bool watch(int event_fd);
  // Cancels the request if it has not started. A search also stops if it has.
  void withdraw();
  void wait();

  // Takes the outcome of an exchange that is done. Returns false if one of its tables was replaced
  // in the meantime, in which case the transport starts again with `validate`.
  bool collect();
  const std::optional<Failure>& failure() const { return failure_; }
  // Writes the method's reply message, or the Error message if the request failed.
  void write_reply(protobuf::Writer& out) const;
  // Does the same in the shorter form that a client's lane carries. A read's results are as in
  // `write_rows`, and a write has only its `version`.
  void write_short_reply(protobuf::Writer& out) const;
  uint64_t version() const { return job_ ? job_->version : 0; }

  size_t label() const { return trace_->label; }  // An index into kRequestLabels.
  bool writes() const { return writes_; }
  RequestTrace& trace() { return *trace_; }
  // Takes the queue slot, for a transport that frees the exchange before its reply has been sent.
  AdmissionControl::QueueSlot take_queue_slot();

 private:
  void start(Method method, const Envelope& envelope);
  void update_trace();

  Scheduler& scheduler_;
  const std::shared_ptr<RequestTrace> trace_;
  Message request_;
  std::optional<uint64_t> stream_id_;
  bool writes_;
  // A valid read or write has a job, and any other valid request has a task.
  std::unique_ptr<Job> job_;
  std::unique_ptr<Task> task_;
  std::optional<Failure> failure_;
};

}  // namespace hotrows
