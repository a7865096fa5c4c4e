#include "calls/task_queue.h"

#include <sys/eventfd.h>

#include <thread>

namespace hotrows {

void TaskQueue::submit(Task& task) {
  std::lock_guard lock(mutex_);
  task.times.submitted = Clock::now();
  lingers_ = task.times.submitted - last_finished_ < kLinger;
  Backlog& backlog = backlogs_[task.is_long];
  if (add(task) && (!spinning_ || backlog.ready.size() > 1)) backlog.task_ready.notify_one();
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
  Backlog& backlog = backlogs_[task.is_long];
  const bool first = backlog.by_client.at(task.request.client).front() == &task;
  if (first && !std::erase(backlog.ready, &task)) return;  // It is running.
  remove(task);
  cancel(task);
  if (backlog.any_ready) backlog.task_ready.notify_one();
}

void TaskQueue::wait(Task& task) {
  std::unique_lock lock(mutex_);
  task_done_.wait(lock, [&] { return task.done.load(); });
}

Task* TaskQueue::take(bool is_long) {
  Backlog& backlog = backlogs_[is_long];
  std::unique_lock lock(mutex_);
  if (!is_long && backlog.ready.empty() && lingers_ && !spinning_) {
    spinning_ = true;
    const auto until = last_finished_ + kLinger;
    lock.unlock();
    while (!backlog.any_ready && Clock::now() < until) std::this_thread::yield();
    // The submitter still holds the mutex, and waiting for it would put this thread to sleep.
    while (!lock.try_lock()) std::this_thread::yield();
    spinning_ = false;
  }
  backlog.task_ready.wait(lock, [&] { return closed_ || !backlog.ready.empty(); });
  if (backlog.ready.empty()) return nullptr;
  Task* task = backlog.ready.front();
  backlog.ready.pop_front();
  task->times.started = Clock::now();
  backlog.any_ready = !backlog.ready.empty();
  return task;
}

void TaskQueue::finish(Task& task) {
  std::lock_guard lock(mutex_);
  task.times.finished = Clock::now();
  if (!task.is_long) last_finished_ = task.times.finished;
  remove(task);
  complete(task);
}

void TaskQueue::requeue_as_long(Task& task) {
  std::lock_guard lock(mutex_);
  remove(task);
  // Once the queue is closed, the threads for long tasks may have ended.
  if (task.withdrawn || closed_) return cancel(task);
  task.is_long = true;
  task.times.started = {};
  if (add(task)) backlogs_[task.is_long].task_ready.notify_one();
}

void TaskQueue::close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  for (Backlog& backlog : backlogs_) {
    for (const auto& [_, tasks] : backlog.by_client) {
      for (Task* task : tasks) task->withdrawn = true;
    }
    backlog.task_ready.notify_all();
  }
}

size_t TaskQueue::size() const {
  std::lock_guard lock(mutex_);
  size_t count = 0;
  for (const Backlog& backlog : backlogs_) {
    for (const auto& [_, tasks] : backlog.by_client) {
      count += std::ranges::count_if(tasks, [](const Task* task) { return !task->withdrawn; });
    }
  }
  return count;
}

// Puts a task in its backlog, and returns whether it is ready to run.
bool TaskQueue::add(Task& task) {
  Backlog& backlog = backlogs_[task.is_long];
  std::deque<Task*>& own = backlog.by_client[task.request.client];
  own.push_back(&task);
  if (own.size() > 1) return false;
  backlog.ready.push_back(&task);
  backlog.any_ready = true;
  return true;
}

// Takes a task out of its backlog, and makes its client's next task ready.
void TaskQueue::remove(Task& task) {
  Backlog& backlog = backlogs_[task.is_long];
  const auto own = backlog.by_client.find(task.request.client);
  const bool first = own->second.front() == &task;
  std::erase(own->second, &task);
  if (own->second.empty()) {
    backlog.by_client.erase(own);
  } else if (first) {
    backlog.ready.push_back(own->second.front());
  }
  backlog.any_ready = !backlog.ready.empty();
}

// Marks a task that has been removed as done, and wakes its owner.
void TaskQueue::complete(Task& task) {
  const int event_fd = task.event_fd;
  task.done = true;  // The task's owner may destroy it from here on.
  task_done_.notify_all();
  if (event_fd >= 0) eventfd_write(event_fd, 1);
}

void TaskQueue::cancel(Task& task) {
  task.failure = Failure::of(Timeout("the request was cancelled before it ran"));
  task.times.finished = Clock::now();
  complete(task);
}

}  // namespace hotrows
