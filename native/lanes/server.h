// This file implements the server for lanes, which bring requests to the engine without Python.
#pragma once

#include <list>

#include "lanes/io_thread.h"

namespace hotrows::lanes {

// `LaneOptions` configures a LaneServer.
struct LaneOptions {
  size_t threads;
  // This limits clients' lanes. Any further lane is closed at once, and its client uses gRPC.
  size_t max_lanes;
  double send_seconds;  // A client has this long to send a request or to read a reply.
};

// A `LaneServer` accepts connections and distributes them among its I/O threads. It must be
// destroyed before its engine.
class LaneServer {
 public:
  LaneServer(Engine& engine, const LaneOptions& options);
  ~LaneServer();

  // Takes ownership of a listening socket.
  void listen(FileDescriptor socket, ListenerConfig config);
  // Stops accepting clients, and closes each client's lane once it has no request in progress.
  // Workers' lanes stay open.
  void drain();

  size_t client_lanes() const;
  std::vector<LaneCounters> counters() const;

 private:
  // A `Listener` is a listening socket and the settings for its connections.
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
  // This is a list because connections keep references to their listener's config.
  std::list<Listener> listeners_;
  std::vector<std::unique_ptr<IoThread>> threads_;
  size_t accepted_ = 0;
  std::thread acceptor_;
};

}  // namespace hotrows::lanes
