// This header defines the thread to which the Executor hands slow work.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

namespace hotrows {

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
    return tasks_.emplace_back(std::move(task)).get_future();
  }

 private:
  void serve(std::stop_token stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = {};
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

}  // namespace hotrows
