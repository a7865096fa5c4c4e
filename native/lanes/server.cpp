#include "lanes/server.h"

namespace hotrows::lanes {

LaneServer::LaneServer(Scheduler& scheduler, const LaneOptions& options)
    : transfers_(scheduler),
      acceptor_([this, limit = options.max_lanes] { return client_lanes() < limit; },
                // A client opens its lanes in a row, so the parts of a request get different
                // threads.
                [this](Socket socket, Rights rights) {
                  threads_[accepted_++ % threads_.size()]->adopt(std::move(socket), rights);
                }) {
  for (size_t i = 0; i < options.threads; ++i) {
    threads_.push_back(std::make_unique<IoThread>(scheduler.engine(), transfers_,
                                                  from_seconds(options.send_seconds)));
  }
}

void LaneServer::listen(FileDescriptor socket, ListenerConfig config) {
  acceptor_.listen(std::move(socket), std::move(config));
}

void LaneServer::drain() {
  acceptor_.drain();
  for (const auto& thread : threads_) thread->drain();
}

size_t LaneServer::client_lanes() const {
  size_t count = 0;
  for (const auto& thread : threads_) count += thread->client_lanes();
  return count;
}

std::vector<LaneCounters> LaneServer::counters() const {
  std::vector<LaneCounters> all = {acceptor_.counters()};
  for (const auto& thread : threads_) all.push_back(thread->counters());
  return all;
}

}  // namespace hotrows::lanes
