// What travels on a lane. client/hotrows/_transport/lanes/frames.py is the other end.
//
// The server speaks first, with its greeting, so that a client sends nothing to a stranger. The
// client sends the key, and then one request at a time, each of which gets one reply.
#pragma once

#include <cstdint>

#include "memory/memory.h"
#include "wire/protobuf.h"

namespace hotrows::lanes {

using protobuf::Bytes;

// Rises with any change to this file's messages, and makes SDKs of other formats use gRPC.
inline constexpr uint32_t kFormat = 2;
// Of a client's lane. A request is pinned on its head's word, and a reply until it has been read.
inline constexpr size_t kLargestRequest = size_t{4} << 20, kLargestReply = size_t{64} << 20;

enum class RequestKind : uint8_t {
  kKey,
  // A ReadRequest. Its reply is a uint32 for each op, which is its dim, plus kHasFound if it lacked
  // some ids; then each op's rows; then the `found` of those ops.
  kRows,
  // The rest are for workers alone. These three carry the messages of the RPC of their name, and
  // keep their place in the queue until the lane's next frame.
  kRead,
  kWrite,
  kStream,
  kRelease,  // Is that frame, when there is no request. It gets no reply.
};
inline constexpr uint32_t kHasFound = uint32_t{1} << 31;

struct RequestHeader {
  uint32_t size;  // Of what follows.
  RequestKind kind;
  uint8_t zeros[3];
  uint64_t client;  // As the server named it over gRPC.
  double timeout;   // In seconds.
};
static_assert(sizeof(RequestHeader) == 24);

enum class ReplyStatus : uint8_t {
  kDone,
  kError,     // The proto's Error.
  kTooLarge,  // For a lane. It did not run.
};

struct ReplyHeader {
  uint32_t size;
  ReplyStatus status;
  uint8_t op;  // In kOpLabels.
  bool writes;
  uint8_t zero;
  uint64_t version;
};
static_assert(sizeof(ReplyHeader) == 16);

struct Frame {
  RequestHeader header;
  Memory body;  // Pinned, for kRows.

  Bytes bytes() const { return {body.get(), header.size}; }
};

}  // namespace hotrows::lanes
