// This file queues the requests that run on threads of their own: searches, model runs and dense
// ops. Reads and writes are queued by the Executor instead.
#pragma once

#include <condition_variable>
#include <deque>
#include <unordered_map>

#include "calls/message.h"
#include "request/job.h"

namespace hotrows {

// A `Task` is one request in a TaskQueue. The submitter owns it, and must keep it alive until it is
// done.
struct Task {
  const Message& request;
  const protobuf::Bytes body;  // This is the request without its StreamRequest, if it came in one.
  const Method method;
  const Clock::time_point deadline;
  AdmissionControl::QueueSlot queue_slot;

  // The thread that runs the task sets either `reply` and its size, or `failure`.
  Memory reply = {};
  size_t reply_bytes = 0;
  std::optional<Failure> failure = {};

  JobTimes times = {};
  int event_fd = -1;  // The queue signals this eventfd when the task is done.
  std::atomic<bool> withdrawn{false}, done{false};

  // Sets the reply to the message that `write` produces.
  template <class Write>
  void set_reply(Write write) {
    reply = heap_block(reply_bytes = protobuf::encoded_size(write));
    protobuf::Writer out(reply.get());
    write(out);
  }
};

// A `TaskQueue` hands tasks to the threads that call `take`. Each client has only one task that is
// running or ready to run, so clients alternate however many tasks they submit.
class TaskQueue {
 public:
  // The first four methods do for a task what the Executor's methods do for a job.
  void submit(Task& task);
  bool watch(Task& task, int event_fd);
  void withdraw(Task& task);
  void wait(Task& task);

  // Waits for a task, which the caller must run and then `finish`. Returns null once the queue is
  // closed and empty.
  Task* take();
  void finish(Task& task);
  // Marks all tasks as withdrawn, so that their threads finish them early.
  void close();

  // Counts the tasks that are waiting or running, and whose callers still want them.
  size_t size() const;

 private:
  void remove(Task& task);

  mutable std::mutex mutex_;
  std::condition_variable task_ready_, task_done_;
  // The first task of each client is either running or in `ready_`.
  std::unordered_map<uint64_t, std::deque<Task*>> by_client_;
  std::deque<Task*> ready_;
  std::atomic<bool> any_ready_{false};  // A spinning thread reads this without the mutex.
  Clock::time_point last_finished_;
  bool lingers_ = false, spinning_ = false, closed_ = false;
};

}  // namespace hotrows
