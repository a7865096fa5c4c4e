// This file defines the protocol of a lane, which is a raw socket that bypasses gRPC. The SDK's
// side is in client/hotrows/_wire/lane_frames.py.
//
// The server sends its greeting first, so that a client never sends the key to some other service.
// The client then sends the key, followed by one request at a time. Each request gets one reply.
#pragma once

#include <cstdint>

#include "memory/memory.h"
#include "wire/protobuf.h"

namespace hotrows::lanes {

using protobuf::Bytes;

// Increase this with any change to the frames in this file. An SDK with another format uses gRPC.
inline constexpr uint32_t kFormat = 2;
// These limits apply to clients' lanes, and bound pinned memory. It is allocated for the size in a
// request's header before the body arrives, and a reply keeps it until the client has read the
// reply.
inline constexpr size_t kLargestRequest = size_t{4} << 20, kLargestReply = size_t{64} << 20;

// `RequestKind` says what the body of a request frame holds.
enum class RequestKind : uint8_t {
  kKey,
  // The body is a ReadRequest. The reply has three parts: a uint32 for each op, which is its dim
  // plus kHasFound if some ids were absent; the rows of each op; and the `found` flags of the ops
  // that have kHasFound.
  kRows,
  // Only workers may send the remaining kinds. The next three carry the messages of the RPC with
  // the same name, and keep their queue slot until the lane's next frame.
  kRead,
  kWrite,
  kStream,
  // A worker sends this to release the queue slot when it has no new request. It gets no reply.
  kRelease,
};

// A `RequestHeader` starts every frame that a client or a worker sends.
struct RequestHeader {
  uint32_t size;  // The size of the body, in bytes.
  RequestKind kind;
  uint8_t zeros[3];
  uint64_t client;  // The number that the server gave this client over gRPC.
  double timeout;   // In seconds.
};
static_assert(sizeof(RequestHeader) == 24);

// `ReplyStatus` says how a request ended.
enum class ReplyStatus : uint8_t {
  kDone,
  kError,     // The body is the proto's Error message.
  kTooLarge,  // The reply would be too large for a lane, so the request did not run.
};

// A `ReplyHeader` starts every reply, and is followed by `size` bytes of body.
struct ReplyHeader {
  uint32_t size;
  ReplyStatus status;
  uint8_t op;  // An index into kOpLabels.
  bool writes;
  uint8_t zero;
  uint64_t version;
};
static_assert(sizeof(ReplyHeader) == 16);

// A `Frame` is a request's header and its body.
struct Frame {
  RequestHeader header;
  Memory body;  // The body of a kRows request is in pinned memory.

  Bytes bytes() const { return {body.get(), header.size}; }
};

}  // namespace hotrows::lanes
