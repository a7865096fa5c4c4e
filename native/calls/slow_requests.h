// This file finds the requests that take too long, and describes them for the server's log.
#pragma once

#include <mutex>

#include "calls/message.h"
#include "request/job.h"

namespace hotrows {

// A `SlowRequestLog` counts slow requests, and keeps a few descriptions until Python takes them.
// It is thread-safe.
class SlowRequestLog {
 public:
  using Counts = std::array<uint64_t, kRequestLabels.size()>;

  // `threshold` is in seconds, and may be infinite.
  explicit SlowRequestLog(double threshold) : threshold_(threshold) {}

  bool is_slow(Clock::duration time) const { return to_seconds(time) >= threshold_; }
  // Counts a request, and calls `describe` only if there is room for its description.
  template <class Describe>
  void add(size_t label, Describe describe) {
    std::lock_guard lock(mutex_);
    ++counts_[label];
    if (descriptions_.size() < kMaxDescriptions) return descriptions_.push_back(describe());
    ++left_out_;
  }

  // Returns the descriptions since the last call, and the number of requests that had no room.
  std::pair<std::vector<std::string>, uint64_t> take();
  Counts counts() const;

 private:
  static constexpr size_t kMaxDescriptions = 10;

  const double threshold_;
  mutable std::mutex mutex_;
  Counts counts_{};
  std::vector<std::string> descriptions_;
  uint64_t left_out_ = 0;
};

// A `ClientAddress` is "host:port", padded with zeros. Its size is fixed so that copying it for
// each request allocates nothing.
using ClientAddress = std::array<char, 64>;
ClientAddress client_address(std::string_view text);

// A `RequestTrace` follows one request from its first byte until its reply has been sent. If that
// took too long, its destructor adds the request to the log. The transport and the Exchange share
// the trace and fill it in, since either may be the last to let go of the request.
class RequestTrace {
 public:
  // `transport` must be a string literal.
  RequestTrace(SlowRequestLog& log, const char* transport, const ClientAddress& client,
               Method method, size_t request_bytes);
  RequestTrace(const RequestTrace&) = delete;
  ~RequestTrace();

  // Takes the request's bytes once the Exchange has no more use for them.
  void take_message(protobuf::Bytes bytes, std::shared_ptr<const void> owner);

  // The transport sets these. `received` is unset if it cannot see a request until it is complete,
  // and `sent` is unset if the reply was not sent.
  const Clock::time_point arrived = Clock::now();
  std::optional<Clock::time_point> received, sent;
  bool incomplete = false;  // This is set while part of the request has yet to arrive.
  std::optional<size_t> reply_bytes;

  // The Exchange sets these. `error` is only the error's name, because its message may quote a key.
  size_t label;
  JobTimes times;
  std::string error;

 private:
  std::string describe(Clock::time_point ended) const;

  SlowRequestLog& log_;
  const char* const transport_;
  const ClientAddress client_;
  const Method method_;
  const size_t request_bytes_;
  // A trace has either a small request's bytes or a large request's summary.
  protobuf::Bytes bytes_;
  std::shared_ptr<const void> owner_;
  std::string summary_;
};

}  // namespace hotrows
