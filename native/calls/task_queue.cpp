#include "calls/task_queue.h"

#include <sys/eventfd.h>

#include <thread>

namespace hotrows {

void TaskQueue::submit(Task& task) {
  std::lock_guard lock(mutex_);
  std::deque<Task*>& own = by_client_[task.request.client];
  own.push_back(&task);
  task.times.submitted = Clock::now();
  lingers_ = task.times.submitted - last_finished_ < kLinger;
  if (own.size() > 1) return;
  ready_.push_back(&task);
  any_ready_ = true;
  if (!spinning_ || ready_.size() > 1) task_ready_.notify_one();
}

bool TaskQueue::watch(Task& task, int event_fd) {
  std::lock_guard lock(mutex_);
  task.event_fd = event_fd;
  return !task.done;
}

void TaskQueue::withdraw(Task& task) {
  std::lock_guard lock(mutex_);
  task.withdrawn = true;
  if (task.done) return;
  const bool first = by_client_.at(task.request.client).front() == &task;
  if (first && !std::erase(ready_, &task)) return;  // It is running.
  task.failure = Failure::of(Timeout("the request was cancelled before it ran"));
  task.times.finished = Clock::now();
  remove(task);
  if (any_ready_) task_ready_.notify_one();
}

void TaskQueue::wait(Task& task) {
  std::unique_lock lock(mutex_);
  task_done_.wait(lock, [&] { return task.done.load(); });
}

Task* TaskQueue::take() {
  std::unique_lock lock(mutex_);
  if (ready_.empty() && lingers_ && !spinning_) {
    spinning_ = true;
    const auto until = last_finished_ + kLinger;
    lock.unlock();
    while (!any_ready_ && Clock::now() < until) std::this_thread::yield();
    // The submitter still holds the mutex, and waiting for it would put this thread to sleep.
    while (!lock.try_lock()) std::this_thread::yield();
    spinning_ = false;
  }
  task_ready_.wait(lock, [&] { return closed_ || !ready_.empty(); });
  if (ready_.empty()) return nullptr;
  Task* task = ready_.front();
  ready_.pop_front();
  task->times.started = Clock::now();
  any_ready_ = !ready_.empty();
  return task;
}

void TaskQueue::finish(Task& task) {
  std::lock_guard lock(mutex_);
  task.times.finished = last_finished_ = Clock::now();
  remove(task);
}

void TaskQueue::close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  for (const auto& [_, tasks] : by_client_) {
    for (Task* task : tasks) task->withdrawn = true;
  }
  task_ready_.notify_all();
}

size_t TaskQueue::size() const {
  std::lock_guard lock(mutex_);
  size_t count = 0;
  for (const auto& [_, tasks] : by_client_) {
    count += std::ranges::count_if(tasks, [](const Task* task) { return !task->withdrawn; });
  }
  return count;
}

// Marks a task as done, and makes its client's next task ready. The caller must hold `mutex_`.
void TaskQueue::remove(Task& task) {
  const auto own = by_client_.find(task.request.client);
  const bool first = own->second.front() == &task;
  std::erase(own->second, &task);
  if (own->second.empty()) {
    by_client_.erase(own);
  } else if (first) {
    ready_.push_back(own->second.front());
  }
  any_ready_ = !ready_.empty();
  const int event_fd = task.event_fd;
  task.done = true;  // The task's owner may destroy it from here on.
  task_done_.notify_all();
  if (event_fd >= 0) eventfd_write(event_fd, 1);
}

}  // namespace hotrows
