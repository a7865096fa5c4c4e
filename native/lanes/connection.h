// One lane: a socket that never blocks, and the request that is on it.
#pragma once

#include "base/file_descriptor.h"
#include "lanes/exchange.h"

namespace hotrows::lanes {

// The peer has gone.
struct PeerClosed : std::runtime_error {
  PeerClosed() : std::runtime_error("it hung up") {}
};

class Connection {
 public:
  enum class State {
    kIdle,
    kReceiving,   // A frame, or the key.
    kValidating,  // Another thread has its exchange.
    kRunning,
    kSending,
  };

  Connection(FileDescriptor socket, const ListenerConfig& config, StagingPool& staging)
      : socket(std::move(socket)), config(config), reader(config, staging) {}

  // All three throw PeerClosed.
  void greet();
  // Takes what has arrived, up to the end of a request, which it returns. Throws as its reader
  // does.
  std::optional<Frame> receive();
  // Sends some of the reply, and returns whether that was the last of it.
  bool send();

  // Its address, for the log.
  std::string peer() const;

  FileDescriptor socket;  // Closed early if the peer goes while its exchange is in use.
  const ListenerConfig& config;
  FrameReader reader;
  std::unique_ptr<Exchange> exchange;
  AdmissionControl::QueueSlot queue_slot;  // Of the last reply, until a worker has passed that on.
  State state = State::kIdle;
  bool awaits_room = false;
  Clock::time_point since, moved;  // When its state began, and when bytes last came or went.
};

}  // namespace hotrows::lanes
