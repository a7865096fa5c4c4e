// This file parses the requests of proto/hotrows/v1/hotrows.proto that carry tensors. Tensors are
// not copied: a parsed request points into its message, which must outlive it. Malformed messages
// raise InvalidRequest.
#pragma once

#include "request/request.h"
#include "wire/protobuf.h"

namespace hotrows {

// An `Envelope` holds a ReadRequest or a WriteRequest that is still to be parsed. If the request
// came in a StreamRequest, the envelope also has that message's id and timeout.
struct Envelope {
  std::optional<protobuf::Bytes> body = {};
  bool writes = false;
  std::optional<uint64_t> stream_id = {};
  double timeout = INFINITY;
  // A stream may send a RunModelRequest instead of a body.
  std::optional<protobuf::Bytes> run = {};
};

// Parses a StreamRequest, but not the request inside it. `parse_request` checks the envelope's
// fields, so that the caller already has the stream id if they are invalid.
Envelope parse_envelope(protobuf::Bytes message);
// Parses the envelope's ReadRequest or WriteRequest, which was sent by `client`.
Request parse_request(const Envelope& envelope, size_t max_bytes, uint64_t client = 0);

ComputeRequest parse_compute(protobuf::Bytes message, size_t max_bytes);
RunRequest parse_run(protobuf::Bytes message, size_t max_bytes);
SearchRequest parse_search(protobuf::Bytes message, size_t max_bytes);

// Returns the strings of a Tensor message. They point into `message`.
std::vector<std::string_view> parse_strings(protobuf::Bytes message);

}  // namespace hotrows
