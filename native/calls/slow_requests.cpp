#include "calls/slow_requests.h"

#include <cstring>
#include <iomanip>
#include <utility>

#include "calls/request_summary.h"

namespace hotrows {

std::pair<std::vector<std::string>, uint64_t> SlowRequestLog::take() {
  std::lock_guard lock(mutex_);
  return {std::exchange(descriptions_, {}), std::exchange(left_out_, 0)};
}

SlowRequestLog::Counts SlowRequestLog::counts() const {
  std::lock_guard lock(mutex_);
  return counts_;
}

ClientAddress client_address(std::string_view text) {
  ClientAddress address{};
  text.copy(address.data(), address.size());
  return address;
}

RequestTrace::RequestTrace(SlowRequestLog& log, const char* transport, const ClientAddress& client,
                           Method method, size_t request_bytes)
    : label(label_of(method)),
      log_(log),
      transport_(transport),
      client_(client),
      method_(method),
      request_bytes_(request_bytes) {}

RequestTrace::~RequestTrace() {
  const auto ended = sent ? *sent : Clock::now();
  if (!log_.is_slow(ended - arrived)) return;
  try {
    log_.add(label, [&] { return describe(ended); });
  } catch (const std::bad_alloc&) {  // The request has been counted all the same.
  }
}

// Whether a request is slow is known only after its reply has been sent. A small request is kept
// until then, so that it costs nothing to describe unless it is slow. A large one must be freed
// now, and its summary is cheap beside the rest of its work.
void RequestTrace::take_message(protobuf::Bytes bytes, std::shared_ptr<const void> owner) try {
  constexpr size_t kSmall = size_t{64} << 10;
  if (bytes.size() > kSmall) {
    summary_ = summarise_request(method_, bytes);
  } else {
    bytes_ = bytes;
    owner_ = std::move(owner);
  }
} catch (const std::bad_alloc&) {  // The request can do without a summary.
}

std::string RequestTrace::describe(Clock::time_point ended) const {
  std::ostringstream out;
  out << std::fixed << std::setprecision(3) << "op=" << kRequestLabels[label]
      << " seconds=" << to_seconds(ended - arrived)
      << " outcome=" << (error.empty() ? (sent ? "OK" : "Cancelled") : error)
      << " client=" << std::string_view(client_.data(), strnlen(client_.data(), client_.size()))
      << " transport=" << transport_ << (owner_ ? summarise_request(method_, bytes_) : summary_)
      << " request_bytes=" << request_bytes_;
  if (reply_bytes) out << " reply_bytes=" << *reply_bytes;

  // Each stage lasts from its start until the start of the next stage that the request reached.
  const auto if_set = [](Clock::time_point time) {
    return time == Clock::time_point() ? std::nullopt : std::optional(time);
  };
  const auto when = [](bool reached, Clock::time_point time) {
    return reached ? std::optional(time) : std::nullopt;
  };
  const std::pair<const char*, std::optional<Clock::time_point>> starts[] = {
      {"receiving", when(received || incomplete, arrived)},
      {"validating", when(!incomplete, received.value_or(arrived))},
      {"queued", if_set(times.submitted)},
      {"running", if_set(times.started)},
      // The log is written in the middle of a write's run, but only its duration matters here.
      {"logging", when(times.logging.count(), times.finished - times.logging)},
      {"sending", if_set(times.finished)}};
  for (auto stage = std::begin(starts); stage != std::end(starts); ++stage) {
    if (!stage->second) continue;
    const auto next = std::find_if(stage + 1, std::end(starts),
                                   [](const auto& later) { return later.second.has_value(); });
    const auto end = next == std::end(starts) ? ended : *next->second;
    out << ' ' << stage->first << '=' << to_seconds(end - *stage->second);
  }
  return out.str();
}

}  // namespace hotrows
