// This header defines the thread to which the Executor hands slow work.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

namespace hotrows {

inline bool is_ready(const std::future<void>& task) {
  return task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// A `BackgroundThread` runs tasks that the Executor must not wait for: allocating and freeing
// memory, rebuilding indexes and writing to disk.
class BackgroundThread {
 public:
  explicit BackgroundThread(const char* name) { pthread_setname_np(thread_.native_handle(), name); }

  // Queues a task. Tasks run in order, and the destructor waits until all of them have run.
  template <class Task>
  std::future<void> run(Task task) {
    std::lock_guard lock(mutex_);
    wake_.notify_one();
    has_task_ = true;
    return tasks_.emplace_back(std::move(task)).get_future();
  }

  // Wakes the thread for a task that is about to come, and has it spin for up to `time`. Waking can
  // take as long as a fast disk takes to sync.
  void expect_task(std::chrono::microseconds time) {
    run([this, until = std::chrono::steady_clock::now() + time] {
      while (!has_task_ && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    });
  }

 private:
  void serve(std::stop_token stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      has_task_ = !tasks_.empty();
      lock.unlock();
      task();
      task = {};
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::atomic<bool> has_task_{false};
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

}  // namespace hotrows
