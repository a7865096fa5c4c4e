// A thread for what the Executor must not wait for: allocating, freeing, rebuilding and the disk.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

namespace hotrows {

class Worker {
 public:
  explicit Worker(const char* name) { pthread_setname_np(thread_.native_handle(), name); }

  // Chores run in order, and all of them before the Worker is gone.
  template <class Chore>
  std::future<void> run(Chore chore) {
    std::lock_guard lock(mutex_);
    wake_.notify_one();
    return chores_.emplace_back(std::move(chore)).get_future();
  }

 private:
  void serve(std::stop_token stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return !chores_.empty(); })) {
      auto chore = std::move(chores_.front());
      chores_.pop_front();
      lock.unlock();
      chore();
      chore = {};
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> chores_;
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

}  // namespace hotrows
