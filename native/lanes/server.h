// Sockets by which requests reach the engine without Python.
#pragma once

#include <list>

#include "lanes/io_thread.h"

namespace hotrows::lanes {

struct Options {
  size_t threads;
  size_t most_lanes;    // Of clients. One more is closed at once, and so uses gRPC.
  double send_seconds;  // That a client has to send a request, or to read a reply.
};

// Must be gone before its engine is.
class Lanes {
 public:
  Lanes(Engine& engine, const Options& options);
  ~Lanes();

  // Takes over a socket that is listening.
  void listen(Descriptor socket, Door door);
  // Lets no more clients in, and ends each one's lane once it has no request. Workers go on.
  void drain();

  size_t client_lanes() const;
  std::vector<Counts> counts() const;

 private:
  struct Listener {
    Descriptor socket;
    Door door;
  };

  void run();
  bool accept(Listener& listener);

  const Options options_;
  Poller poller_;
  const int bell_;
  std::mutex mutex_;
  std::list<Listener> listeners_;  // Connections refer to their doors.
  std::vector<std::unique_ptr<IoThread>> threads_;
  size_t accepted_ = 0;
  std::thread acceptor_;
};

}  // namespace hotrows::lanes
