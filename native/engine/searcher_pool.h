// This file lets the running searches take turns on the device.
#pragma once

#include <condition_variable>
#include <list>
#include <variant>

#include "device/backend.h"

namespace hotrows {

// A `SearcherPool` lends out a backend's searchers, in the order in which they are asked for. A
// search takes one for each sweep, so a short search does not wait for the whole of a long one.
class SearcherPool {
 public:
  using Lease = std::unique_ptr<Searcher, std::function<void(Searcher*)>>;

  SearcherPool(Backend& backend, size_t count);
  // Waits for a searcher, and calls `checkpoint` every few milliseconds meanwhile.
  Lease take(const Checkpoint& checkpoint);

 private:
  std::vector<std::unique_ptr<Searcher>> searchers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Searcher*> idle_;
  std::list<std::monostate> waiting_;  // Each waiting thread holds its place in this queue.
};

}  // namespace hotrows
