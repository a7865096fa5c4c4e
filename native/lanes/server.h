// Sockets by which requests reach the engine without Python.
#pragma once

#include <list>

#include "lanes/io_thread.h"

namespace hotrows::lanes {

struct LaneOptions {
  size_t threads;
  size_t max_lanes;     // Of clients. One more is closed at once, and so uses gRPC.
  double send_seconds;  // That a client has to send a request, or to read a reply.
};

// Must be gone before its engine is.
class LaneServer {
 public:
  LaneServer(Engine& engine, const LaneOptions& options);
  ~LaneServer();

  // Takes over a socket that is listening.
  void listen(FileDescriptor socket, ListenerConfig config);
  // Lets no more clients in, and ends each one's lane once it has no request. Workers go on.
  void drain();

  size_t client_lanes() const;
  std::vector<LaneCounters> counters() const;

 private:
  struct Listener {
    FileDescriptor socket;
    ListenerConfig config;
  };

  void run();
  bool accept(Listener& listener);

  const LaneOptions options_;
  Poller poller_;
  const int event_fd_;
  std::mutex mutex_;
  std::list<Listener> listeners_;  // Connections refer to their doors.
  std::vector<std::unique_ptr<IoThread>> threads_;
  size_t accepted_ = 0;
  std::thread acceptor_;
};

}  // namespace hotrows::lanes
