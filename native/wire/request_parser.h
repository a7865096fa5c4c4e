// The parser of requests.
#pragma once

#include "request/request.h"
#include "wire/protobuf.h"

namespace hotrows {

// A StreamRequest, with its ReadRequest or WriteRequest still to parse.
struct Envelope {
  std::optional<protobuf::Bytes> body = {};
  bool writes = false;
  std::optional<uint64_t> stream_id = {};
  double timeout = INFINITY;
  std::optional<protobuf::Bytes> run = {};  // A RunModelRequest, in place of the body.
};

Envelope parse_envelope(protobuf::Bytes message);
Request parse_request(const Envelope& envelope, size_t max_bytes, uint64_t client = 0);

ComputeRequest parse_compute(protobuf::Bytes message, size_t max_bytes);
RunRequest parse_run(protobuf::Bytes message, size_t max_bytes);
SearchRequest parse_search(protobuf::Bytes message, size_t max_bytes);

// The strings of a Tensor, which point into `message`.
std::vector<std::string_view> parse_strings(protobuf::Bytes message);

}  // namespace hotrows
