// This file declares the Scheduler, which has a queue for every kind of serialised request.
#pragma once

#include <thread>

#include "calls/slow_requests.h"
#include "calls/task_queue.h"
#include "engine/engine.h"

namespace hotrows {

// A `Scheduler` adds to an engine the queues for searches and for dense work, which gRPC and lanes
// share. It runs searches on its own threads. Dense ops and models are written in Python, so two of
// the server's Python threads take those tasks.
//
// All exchanges and traces must be destroyed before their Scheduler.
class Scheduler {
 public:
  // A request that takes at least `slow_seconds` goes into `slow_requests`.
  explicit Scheduler(Engine& engine, double slow_seconds = INFINITY);
  ~Scheduler() { searches_.close(); }

  Engine& engine() { return engine_; }
  SlowRequestLog& slow_requests() { return slow_requests_; }
  TaskQueue& dense() { return dense_; }
  TaskQueue& queue_for(const Task& task) {
    return task.method == Method::kSearch ? searches_ : dense_;
  }

 private:
  void serve_searches();
  void run_search(Task& task);

  Engine& engine_;
  SlowRequestLog slow_requests_;
  TaskQueue searches_, dense_;
  // This many searches take turns on the device, so a few long ones do not keep a short one
  // waiting.
  std::array<std::jthread, 32> search_threads_;
};

}  // namespace hotrows
