#include "engine/searcher_pool.h"

namespace hotrows {

SearcherPool::SearcherPool(Backend& backend, size_t count) : searchers_(count) {
  for (auto& searcher : searchers_) idle_.push_back((searcher = backend.make_searcher()).get());
}

SearcherPool::Lease SearcherPool::take(const Checkpoint& checkpoint) {
  std::unique_lock lock(mutex_);
  const auto place = waiting_.emplace(waiting_.end());
  const auto leave_queue = [&] {
    waiting_.erase(place);
    changed_.notify_all();
  };
  const auto has_turn = [&] { return place == waiting_.begin() && !idle_.empty(); };
  while (!changed_.wait_for(lock, kCheckpointInterval, has_turn)) {
    lock.unlock();  // The checkpoint may wait for the GIL.
    try {
      checkpoint();
    } catch (...) {
      lock.lock();
      leave_queue();
      throw;
    }
    lock.lock();
  }
  leave_queue();
  Searcher* searcher = idle_.back();
  idle_.pop_back();
  return Lease(searcher, [this](Searcher* returned) {
    std::lock_guard guard(mutex_);
    idle_.push_back(returned);
    changed_.notify_all();
  });
}

}  // namespace hotrows
