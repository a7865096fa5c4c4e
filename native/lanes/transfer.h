// This file assembles a request from the one or more lanes that carry it, and divides its reply
// among them.
#pragma once

#include <sys/uio.h>

#include <bitset>

#include "calls/exchange.h"
#include "lanes/frames.h"
#include "lanes/tls.h"

namespace hotrows::lanes {

// `Rights` says what the peer of a lane may do, which depends on the key that it sent.
struct Rights {
  bool is_worker = false;
  std::shared_ptr<const Failure> write_denial = {};  // This is null if the peer may write.
};

// A `Transfer` is one request and its reply on their way through lanes. The lanes may belong to
// different I/O threads. The lane whose part arrives last runs the exchange, and the others wait
// until `state` changes.
//
// A client's request takes a queue slot as soon as its header has arrived. The queue's limit on
// bytes therefore also bounds the pinned memory of requests that are still arriving.
class Transfer {
 public:
  // `State` says how far the request has come.
  enum class State {
    kReceiving,
    kRunning,
    kReplying,
    kAbandoned,  // A lane was closed before the request was complete, so it will not run.
    kUnanswered  // The lane that ran the request was closed, so there will be no reply.
  };

  Transfer(Scheduler& scheduler, const AddressedHeader& header, const Rights& rights);

  // Adds the lane that sent `header`, and returns whether all parts now have a lane. `event_fd` is
  // signalled when the state changes. Throws Malformed.
  bool join(const RequestHeader& header, const Rights& rights, int event_fd);
  bool lacks_lanes() const;
  // Each lane calls `allocate` before it receives its part. Pinning memory is slow, so a lane calls
  // it on another thread if `slow_to_allocate`.
  bool slow_to_allocate() const { return slow_to_allocate_; }
  void allocate();
  // Returns the memory for the request's body. It is null if the request has been rejected, and the
  // lanes then discard their parts.
  std::byte* body() const { return body_.get(); }
  // Records that a part has arrived. Returns true for the last part, whose lane then runs
  // `exchange`.
  bool complete_part();
  Exchange& exchange() { return *exchange_; }
  // Lays out the reply of the exchange, after its `collect`, and tells the other lanes.
  void publish_reply();
  // Returns the buffers that one lane sends. Rows are sent from the memory that the device wrote
  // them to.
  std::vector<iovec> reply_part(size_t part) const;
  // Records that one lane has sent all of its part of the reply.
  void part_sent(Clock::time_point time);

  State state() const { return state_; }
  // Makes sure that an incomplete request never runs. Returns false if it is already complete.
  bool abandon();
  // Tells the other lanes that there will be no reply. Returns false if there is one already.
  bool leave_unanswered() { return change_state(State::kRunning, State::kUnanswered); }
  // Gives up the request's memory after the exchange's `collect`, so that the caller can choose the
  // thread that frees it.
  std::shared_ptr<std::byte> take_body() { return std::move(body_); }
  // Returns the larger of the request's size and the reply's, which is 0 until it is published.
  size_t largest_message() const;
  Clock::time_point completed() const { return *trace_->received; }

 private:
  bool change_state(State from, State to);

  Scheduler& scheduler_;
  const RequestHeader header_;
  const Rights rights_;
  const Clock::time_point deadline_;
  const std::shared_ptr<RequestTrace> trace_;
  AdmissionControl::QueueSlot queue_slot_;
  std::optional<Failure> rejection_;
  std::shared_ptr<std::byte> body_;
  bool slow_to_allocate_ = false;
  std::mutex allocation_mutex_;

  mutable std::mutex mutex_;
  std::bitset<kMaxParts> joined_;
  std::vector<int> event_fds_;
  std::atomic<int> parts_missing_, parts_unsent_;
  std::atomic<State> state_{State::kReceiving};

  std::optional<Exchange> exchange_;
  ReplyHeader reply_header_{};
  Memory encoded_;  // This has the bytes of the reply that no array holds.
  std::vector<iovec> reply_;
};

// `Transfers` lets the lanes of one request find their shared Transfer. It is thread-safe.
class Transfers {
 public:
  explicit Transfers(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Checks a header, and returns the transfer of which it is a part. Throws Malformed.
  std::shared_ptr<Transfer> join(const AddressedHeader& header, const Rights& rights, int event_fd);

 private:
  void check(const RequestHeader& header, const Rights& rights) const;

  Scheduler& scheduler_;
  std::mutex mutex_;
  // These transfers still lack some of their lanes.
  std::unordered_map<uint64_t, std::weak_ptr<Transfer>> incomplete_;
};

}  // namespace hotrows::lanes
