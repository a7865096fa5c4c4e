// This file queues the requests that run on threads of their own: searches, model runs and dense
// ops. Reads and writes are queued by the Executor instead.
#pragma once

#include <array>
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
  int event_fd = -1;     // The queue signals this eventfd when the task is done.
  bool is_long = false;  // See `TaskQueue::requeue_as_long`.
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
// running or ready to run, so clients alternate however many tasks they submit. Tasks that turn out
// to be long take such turns separately, on other threads, so that short tasks can pass them.
class TaskQueue {
 public:
  // The first four methods do for a task what the Executor's methods do for a job.
  void submit(Task& task);
  bool watch(Task& task, int event_fd);
  void withdraw(Task& task);
  void wait(Task& task);

  // Waits for a task, which the caller must run and then `finish`. Returns null once the queue is
  // closed and has no such task left.
  Task* take(bool is_long = false);
  void finish(Task& task);
  // Gives back a task that was taken, instead of finishing it. `take(true)` will return it.
  void requeue_as_long(Task& task);
  // Marks all tasks as withdrawn, so that their threads finish them early.
  void close();

  // Counts the tasks that are waiting or running, and whose callers still want them.
  size_t size() const;

 private:
  // A `Backlog` holds either the long tasks or all the others.
  struct Backlog {
    // The first task of each client is either running or in `ready`.
    std::unordered_map<uint64_t, std::deque<Task*>> by_client;
    std::deque<Task*> ready;
    std::atomic<bool> any_ready{false};  // A spinning thread reads this without the mutex.
    std::condition_variable task_ready;
  };

  // The caller of these four must hold `mutex_`.
  bool add(Task& task);
  void remove(Task& task);
  void complete(Task& task);
  void cancel(Task& task);

  mutable std::mutex mutex_;
  std::condition_variable task_done_;
  std::array<Backlog, 2> backlogs_;  // The index is `Task::is_long`.
  // The next three fields do not apply to long tasks, for which no thread spins.
  Clock::time_point last_finished_;
  bool lingers_ = false, spinning_ = false, closed_ = false;
};

}  // namespace hotrows
