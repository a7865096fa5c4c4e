// This file moves the frames of one authenticated lane. The I/O thread decides when each step runs.
#pragma once

#include "lanes/socket.h"
#include "lanes/transfer.h"

namespace hotrows::lanes {

// A `LaneConnection` is one lane: its socket, its state and its part of the current request. The
// methods that use the socket may throw PeerClosed or Malformed.
class LaneConnection {
 public:
  // `State` says which step of a request the lane has reached.
  enum class State {
    kIdle,
    kReceiving,   // Some of a header or of a body has arrived.
    kAllocating,  // The helper thread is allocating memory for the body.
    kWaiting,     // The lane's part has arrived, and another lane will run the request.
    kValidating,  // The helper thread is using the exchange.
    kRunning,
    kSending,
  };

  LaneConnection(Socket socket, Rights rights)
      : socket(std::move(socket)), rights(std::move(rights)) {
    header.address = client_address(this->socket.peer());
  }

  // Each of these two reads the available bytes, and returns whether the header or the lane's part
  // of the body is complete.
  bool receive_header();
  bool receive_body();
  bool has_partial_header() const { return header_bytes_ > 0; }
  // Handles input on a lane that awaits its reply. The usual cause is that the client has given up
  // and closed the lane.
  void reject_input();

  // Starts on the lane's part of the transfer's reply. `send` then sends some of it, and returns
  // whether all of it has been sent.
  void start_reply();
  bool send();
  // Tries to tell the client that the request which it may be sending will not run.
  void send_not_run() noexcept;
  // Returns how long the current message has made no progress. It notices progress only when it is
  // called, so call it at regular intervals.
  Clock::duration time_without_progress(Clock::time_point now);

  // The socket is closed before the rest is destroyed if the peer leaves while the transfer is in
  // use.
  Socket socket;
  const Rights rights;
  AddressedHeader header{};
  std::shared_ptr<Transfer> transfer;  // This is set from a request's header until its reply.
  bool runs_exchange = false;
  // This is the slot of the last reply to a worker. It is kept until the worker's next frame, which
  // shows that the worker has forwarded the reply.
  AdmissionControl::QueueSlot queue_slot;
  State state = State::kIdle;
  uint32_t watched_events = 0;
  // These are when the current state began, and when bytes were last sent or received.
  Clock::time_point state_since, last_activity;

 private:
  void consume(size_t bytes);

  size_t header_bytes_ = 0, body_bytes_ = 0;  // These count what has arrived of the current frame.
  std::vector<iovec> reply_;
  size_t next_buffer_ = 0;
  // These count the bytes of all bodies and replies, up to now and up to `last_progress_`.
  int64_t total_bytes_ = 0, bytes_at_progress_ = 0;
  Clock::time_point last_progress_;
};

}  // namespace hotrows::lanes
