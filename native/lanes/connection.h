// This file takes a request on one lane from the bytes of its frame to the bytes of its reply. The
// I/O thread decides when each step runs.
#pragma once

#include <sys/uio.h>

#include "base/errors.h"
#include "base/file_descriptor.h"
#include "engine/engine.h"
#include "lanes/frames.h"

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

// An `Exchange` is one request and its reply. Call `validate` and `reserve`, submit the `job` to
// the Executor if there is one, and then call `build_reply`. An error in any step becomes the
// reply.
class Exchange {
 public:
  Exchange(Engine& engine, Frame frame) : engine_(engine), frame_(std::move(frame)) {}

  // The `slow_to_` methods say whether the step may be slow. The caller then runs it on another
  // thread.
  bool slow_to_validate() const;
  void validate();
  bool slow_to_reserve() const { return job_ && Engine::slow_to_reserve(*job_); }
  void reserve();

  // Returns the job, or null if the request was rejected and there is nothing to run.
  Job* job() const { return job_.get(); }
  // Builds the reply once the job is done. Returns false if a table was replaced meanwhile, in
  // which case the caller starts again with `validate`.
  bool build_reply();

  const ReplyHeader& header() const { return header_; }
  // Returns the name of the error in the reply, or null.
  const char* error() const { return error_; }
  Clock::time_point arrived() const { return arrived_; }
  // Returns the unsent buffers of the reply. Rows are sent from the memory that the device wrote
  // them to.
  std::span<const iovec> unsent() const { return std::span(buffers_).subspan(next_buffer_); }
  void sent(size_t bytes);
  // Takes the queue slot of a worker's request after the reply has been sent. A kRows request
  // returns no slot, because its slot ends with the exchange.
  AdmissionControl::QueueSlot take_queue_slot();

 private:
  template <class Work>
  void catch_errors(Work work);
  void reject(const Error& error);
  void lay_out_message();
  void append_buffer(const void* data, size_t size);

  Engine& engine_;
  const Frame frame_;  // The job points into the frame.
  const Clock::time_point arrived_ = Clock::now();
  std::optional<uint64_t> stream_id_;
  std::unique_ptr<Job> job_;

  ReplyHeader header_{};
  const char* error_ = nullptr;
  // This holds the parts of the reply that are not in the job's memory.
  std::vector<std::byte> encoded_;
  std::vector<iovec> buffers_;
  size_t next_buffer_ = 0;
};

// A `LaneConnection` is one lane: its socket, its state and its current request.
class LaneConnection {
 public:
  // `State` says which step of a request the lane has reached.
  enum class State {
    kIdle,
    kReceiving,   // Part of a frame has arrived, or the key is still expected.
    kValidating,  // The validation thread is using the exchange.
    kRunning,
    kSending,
  };

  LaneConnection(FileDescriptor socket, const ListenerConfig& config, StagingPool& staging)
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
