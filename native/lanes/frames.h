// This file defines the protocol of a lane, which is a raw socket that bypasses gRPC. The SDK's
// side is in client/hotrows/_wire/lane_frames.py.
//
// After the TLS handshake, if there is one, the server sends its greeting first, so that a client
// never sends its key to some other service. The client then sends the key, followed by one request
// at a time. Each request gets one reply.
//
// A request may be spread over several lanes, because one socket moves only a few GB a second. Each
// lane then carries a header and one part of the request's body, and later a header and the same
// part of the reply's body.
#pragma once

#include <algorithm>
#include <cstdint>

#include "calls/slow_requests.h"

namespace hotrows::lanes {

// Increase this with any change to the frames in this file. An SDK with another format uses gRPC.
inline constexpr uint32_t kFormat = 3;
inline constexpr size_t kKeyBytes = 32;
inline constexpr uint8_t kMaxParts = 8;

// A worker sends a header with this in place of a method, to release the queue slot of its last
// reply when it has no new request. It gets no reply.
inline constexpr auto kRelease = static_cast<Method>(255);

// A `RequestHeader` starts every frame that a client or a worker sends.
struct RequestHeader {
  uint32_t size;  // The size of the whole body, in bytes.
  Method method;  // The body is this method's request. Only workers may send kStream.
  uint8_t part, parts, zero;
  uint64_t client;    // The number that the server gave this client over gRPC.
  double timeout;     // In seconds.
  uint64_t transfer;  // The parts of one request share this random number.
};
static_assert(sizeof(RequestHeader) == 32);

// An `AddressedHeader` adds the address of the request's client, for the log. A worker sends all of
// it, because its lanes carry the requests of many clients. A client sends only the RequestHeader.
struct AddressedHeader : RequestHeader {
  ClientAddress address;
};
static_assert(sizeof(AddressedHeader) == sizeof(RequestHeader) + sizeof(ClientAddress));

// `ReplyStatus` says how a request ended.
enum class ReplyStatus : uint8_t {
  // A worker gets the method's reply message. A client gets `Exchange::write_short_reply`.
  kDone,
  kError,  // The body is the proto's Error message.
  // The server is closing the lane, and will not run a request that is on its way. A stopping
  // server also sends this on idle lanes, so that a writer can tell that its write did not apply.
  kNotRun,
};

// A `ReplyHeader` starts every reply.
struct ReplyHeader {
  uint32_t size;  // The size of the whole body, in bytes.
  ReplyStatus status;
  uint8_t label;  // An index into kRequestLabels.
  bool writes;
  uint8_t zero;
  uint64_t version;
};
static_assert(sizeof(ReplyHeader) == 16);

// Returns the start and the end of one part of a body. Parts are multiples of 64 KiB, so a small
// body is wholly in the first.
inline std::pair<size_t, size_t> range_of_part(size_t size, size_t part, size_t parts) {
  constexpr size_t kUnit = size_t{64} << 10;
  const size_t step = (size + parts * kUnit - 1) / (parts * kUnit) * kUnit;
  return {std::min(part * step, size), std::min((part + 1) * step, size)};
}

}  // namespace hotrows::lanes
