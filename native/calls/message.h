// This file defines a serialised request as a transport receives it, and a serialised error.
#pragma once

#include <memory>

#include "base/format.h"
#include "request/admission.h"
#include "request/request.h"
#include "wire/reply_writer.h"

namespace hotrows {

// Waking a thread takes longer than a small request. So a thread spins for this long after a reply,
// provided that the request arrived within this time of the reply before it.
inline constexpr std::chrono::microseconds kLinger(1000);

// A `Method` names the RPC whose request a message holds. client/hotrows/_wire/lane_frames.py has
// the same numbers.
enum class Method : uint8_t { kRead, kWrite, kSearch, kRunModel, kCompute, kStream };

// These are the values of the `op` label in metrics. The last three are in the order of `Method`.
inline constexpr auto kRequestLabels = [] {
  std::array<const char*, kOpLabels.size() + 3> labels{};
  std::ranges::copy(std::array{"search", "run_model", "compute"},
                    std::ranges::copy(kOpLabels, labels.begin()).out);
  return labels;
}();

inline bool is_task(Method method) {
  return method >= Method::kSearch && method <= Method::kCompute;
}

// Returns the label of a request whose ops are not known.
inline size_t label_of(Method method) {
  if (!is_task(method)) return op_label(std::nullopt, method == Method::kWrite);
  return kOpLabels.size() + static_cast<size_t>(method) - static_cast<size_t>(Method::kSearch);
}

// A `Message` is a serialised request, together with what its transport knows about it.
struct Message {
  Method method;
  protobuf::Bytes bytes;
  std::shared_ptr<const void> owner;  // This keeps `bytes` alive.
  uint64_t client;
  Clock::time_point deadline;
  bool staged = false;  // See `Request::staged`.
  // A transport may have taken a slot for the bytes. Validation exchanges it for the request's own.
  AdmissionControl::QueueSlot queue_slot = {};
};

// A `Failure` is an error that is ready to be sent. It may come from C++ or from Python.
struct Failure {
  std::string name;
  std::string encoded;  // A serialised Error message.

  static Failure of(const Error& error) {
    const auto write = [&](protobuf::Writer& out) { write_error(error, out); };
    Failure failure{error.name(), std::string(protobuf::encoded_size(write), 0)};
    protobuf::Writer out(reinterpret_cast<std::byte*>(failure.encoded.data()));
    write(out);
    return failure;
  }
};

// Runs `work`, and returns the failure to report if it throws. Stale is left for the caller.
template <class Work>
std::optional<Failure> failure_of(Work work) try {
  std::optional<Failure> failure;
  report_errors(work, [&](const Error& error) { failure = Failure::of(error); });
  return failure;
} catch (const Stale&) {
  throw;
} catch (const std::exception& error) {
  return Failure::of(Error("Error", concat("the server failed with ", quote(error.what()))));
}

}  // namespace hotrows
