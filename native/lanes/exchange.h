// One request on a lane, from its frame to the pieces of its reply. It knows no socket.
#pragma once

#include <sys/uio.h>

#include "base/errors.h"
#include "engine/engine.h"
#include "lanes/frames.h"

namespace hotrows::lanes {

// Its life: check, reserve, the Executor's submit if it has a `job`, then answer. What goes wrong
// in any of them becomes its reply.
class Exchange {
 public:
  Exchange(Engine& engine, Frame frame) : engine_(engine), frame_(std::move(frame)) {}

  // These two may take long, if they say so, and may then be left to another thread.
  bool slow_to_validate() const;
  void validate();
  bool slow_to_reserve() const { return job_ && Engine::slow_to_reserve(*job_); }
  void reserve();

  // Null if there is nothing to run.
  Job* job() const { return job_.get(); }
  // Once the job is done. False if its table was switched meanwhile: it is to be checked again.
  bool build_reply();

  const ReplyHeader& header() const { return header_; }
  // The name of the error in the reply, if it has one.
  const char* error() const { return error_; }
  Clock::time_point arrived() const { return arrived_; }
  // The rest of the reply, with its rows where the device wrote them.
  std::span<const iovec> unsent() const { return std::span(buffers_).subspan(next_buffer_); }
  void sent(size_t bytes);
  // Once it has all been sent, the place that the reply still holds, if any.
  AdmissionControl::QueueSlot take_queue_slot();

 private:
  template <class Work>
  void catch_errors(Work work);
  void reject(const Error& error);
  void lay_out_rows();
  void lay_out_message();
  void append_buffer(const void* data, size_t size);

  Engine& engine_;
  const Frame frame_;  // The job points into it.
  const Clock::time_point arrived_ = Clock::now();
  std::optional<uint64_t> stream_id_;
  std::unique_ptr<Job> job_;

  ReplyHeader header_{};
  const char* error_ = nullptr;
  std::vector<std::byte> encoded_;  // All of the reply that is not in the job.
  std::vector<iovec> buffers_;
  size_t next_buffer_ = 0;
};

}  // namespace hotrows::lanes
