#include "calls/scheduler.h"

#include "search/search.h"

namespace hotrows {

Scheduler::Scheduler(Engine& engine, double slow_seconds)
    : engine_(engine), slow_requests_(slow_seconds) {
  for (std::jthread& thread : search_threads_) {
    thread = std::jthread([this] { serve_searches(); });
    pthread_setname_np(thread.native_handle(), "hotrows-search");
  }
}

void Scheduler::serve_searches() {
  while (Task* task = searches_.take()) {
    task->failure = failure_of([&] { run_search(*task); });
    searches_.finish(*task);
  }
}

void Scheduler::run_search(Task& task) {
  SearchRequest request = parse_search(task.body, engine_.limits().max_message_bytes);
  request.reads.client = task.request.client;
  task.queue_slot.reset();  // The search takes a new slot, whose size includes the reply.
  Neighbours found = search(engine_, request, task.deadline, [&] {
    if (task.withdrawn) throw Timeout("the search was cancelled while it ran");
  });
  task.set_reply([&](protobuf::Writer& out) { write_neighbours(found, out); });
  task.queue_slot = std::move(found.queue_slot);
}

}  // namespace hotrows
