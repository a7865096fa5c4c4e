// This file implements the server for lanes, which bring requests to the engine without gRPC.
#pragma once

#include "lanes/acceptor.h"
#include "lanes/io_thread.h"

namespace hotrows::lanes {

// `LaneOptions` configures a LaneServer.
struct LaneOptions {
  size_t threads;
  // This limits clients' lanes. Any further lane is closed at once, and its client uses gRPC.
  size_t max_lanes;
  double send_seconds;  // A request or a reply may make no progress for this long.
};

// A `LaneServer` accepts connections and distributes them among its I/O threads. It must be
// destroyed before its Scheduler.
class LaneServer {
 public:
  LaneServer(Scheduler& scheduler, const LaneOptions& options);

  // Takes ownership of a listening socket.
  void listen(FileDescriptor socket, ListenerConfig config);
  // Stops accepting clients, and closes each client's lane once it has no request to answer.
  // Workers' lanes stay open.
  void drain();

  size_t client_lanes() const;
  std::vector<LaneCounters> counters() const;

 private:
  // The members are in this order because each one uses those before it.
  Transfers transfers_;
  std::vector<std::unique_ptr<IoThread>> threads_;
  size_t accepted_ = 0;
  Acceptor acceptor_;
};

}  // namespace hotrows::lanes
