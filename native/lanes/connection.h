// This file receives request frames and sends replies on the non-blocking socket of one lane.
#pragma once

#include "base/file_descriptor.h"
#include "lanes/exchange.h"

namespace hotrows::lanes {

// A `ListenerConfig` says how peers of one listening socket authenticate and what they may send.
struct ListenerConfig {
  std::string greeting, key;
  bool for_workers;
  size_t largest_request;
};

// `Malformed` reports a protocol violation, after which the connection must be closed.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};
// `WrongKey` reports that the peer failed to authenticate.
struct WrongKey : std::runtime_error {
  WrongKey() : std::runtime_error("it sent the wrong key") {}
};

// `PeerClosed` reports that the peer closed the connection or that the socket failed.
struct PeerClosed : std::runtime_error {
  PeerClosed() : std::runtime_error("it hung up") {}
};

// A `FrameReader` assembles frames from untrusted bytes as they arrive, and checks the peer's key.
class FrameReader {
 public:
  FrameReader(const ListenerConfig& config, StagingPool& staging)
      : config_(config), staging_(staging) {}

  // Returns the buffer for the next bytes, which is the rest of the header or of the body. It is
  // never empty.
  std::span<std::byte> free_space();
  // Records that `count` bytes were written to `free_space`. Returns the frame that they complete,
  // unless it is the key. Throws Malformed, WrongKey or an allocation error.
  std::optional<Frame> advance(size_t count);

  bool authenticated() const { return authenticated_; }
  bool between_frames() const { return !filled_; }
  // Returns the memory that is allocated for the partly received frame.
  size_t held_bytes() const { return frame_.body ? frame_.header.size : 0; }

 private:
  void check_header() const;
  void check_key(Bytes offered);

  const ListenerConfig& config_;
  StagingPool& staging_;
  Frame frame_{};
  size_t filled_ = 0;  // This counts the bytes received of the current frame, including its header.
  bool authenticated_ = false;
};

// A `Connection` is one lane: its socket, its state and its current request.
class Connection {
 public:
  enum class State {
    kIdle,
    kReceiving,   // Part of a frame has arrived, or the key is still expected.
    kValidating,  // The validation thread is using the exchange.
    kRunning,
    kSending,
  };

  Connection(FileDescriptor socket, const ListenerConfig& config, StagingPool& staging)
      : socket(std::move(socket)), config(config), reader(config, staging) {}

  // Sends the server's greeting. This method and the next two may throw PeerClosed.
  void greet();
  // Reads the available bytes up to the end of one request, and returns the request if it is
  // complete. It also throws the errors of `FrameReader::advance`.
  std::optional<Frame> receive();
  // Sends part of the reply, and returns whether the whole reply has been sent.
  bool send();

  // Returns the peer's address, for log messages.
  std::string peer() const;

  // The socket is closed before the rest is destroyed if the peer leaves while the exchange is in
  // use.
  FileDescriptor socket;
  const ListenerConfig& config;
  FrameReader reader;
  std::unique_ptr<Exchange> exchange;
  // This is the slot of the last reply to a worker. It is kept until the worker's next frame, which
  // shows that the worker has forwarded the reply.
  AdmissionControl::QueueSlot queue_slot;
  State state = State::kIdle;
  bool awaits_writable = false;
  // These are when the current state began, and when bytes were last sent or received.
  Clock::time_point state_since, last_activity;
};

}  // namespace hotrows::lanes
