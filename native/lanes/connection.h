// One lane: a socket that never blocks, and the request that is on it.
#pragma once

#include "base/file_descriptor.h"
#include "lanes/exchange.h"

namespace hotrows::lanes {

// Who may come in by a listening socket, and what they may send.
struct ListenerConfig {
  std::string greeting, key;
  bool for_workers;
  size_t largest_request;
};

// After one of these, nothing more on a connection can be made sense of.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct WrongKey : std::runtime_error {
  WrongKey() : std::runtime_error("it sent the wrong key") {}
};

// The peer has gone.
struct PeerClosed : std::runtime_error {
  PeerClosed() : std::runtime_error("it hung up") {}
};

// Puts frames together from bytes as they arrive. It trusts none of them.
class FrameReader {
 public:
  FrameReader(const ListenerConfig& config, StagingPool& staging)
      : config_(config), staging_(staging) {}

  // Where the next bytes go: a body's own memory, or the rest of a head. Never empty.
  std::span<std::byte> free_space();
  // Takes note of bytes put in `room`, and returns the frame that they complete, unless that is the
  // key. Throws Malformed, WrongKey, and what allocating does.
  std::optional<Frame> advance(size_t count);

  bool authenticated() const { return authenticated_; }
  bool between_frames() const { return !filled_; }
  // What the frame under way is holding.
  size_t held_bytes() const { return frame_.body ? frame_.header.size : 0; }

 private:
  void check_header() const;
  void check_key(Bytes offered);

  const ListenerConfig& config_;
  StagingPool& staging_;
  Frame frame_{};
  size_t filled_ = 0;  // Of the head and then of the body.
  bool authenticated_ = false;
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
  bool awaits_writable = false;
  Clock::time_point state_since,
      last_activity;  // When its state began, and when bytes last came or went.
};

}  // namespace hotrows::lanes
