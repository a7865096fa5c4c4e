// This file takes one request on a lane from its frame to the buffers of its reply, without doing
// I/O.
#pragma once

#include <sys/uio.h>

#include "base/errors.h"
#include "engine/engine.h"
#include "lanes/frames.h"

namespace hotrows::lanes {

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
  void lay_out_rows();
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

}  // namespace hotrows::lanes
