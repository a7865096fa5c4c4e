// The parser of requests.
#pragma once

#include "request/request.h"
#include "wire/protobuf.h"

namespace hotrows {

// A StreamRequest, with its ReadRequest or WriteRequest still to parse.
struct Envelope {
  uint64_t id = 0;
  double timeout = INFINITY;
  bool writes = false;
  std::optional<protobuf::Bytes> body;
  std::optional<protobuf::Bytes> run = {};  // A RunModelRequest, in place of the body.
};

Envelope parse_envelope(protobuf::Bytes message);
// Apart from parsing, so that a refusal can still carry the id.
void check_envelope(const Envelope& envelope);
// The request's tensors point into `message`.
Request parse_request(protobuf::Bytes message, bool writes, size_t max_bytes);

ComputeRequest parse_compute(protobuf::Bytes message, size_t max_bytes);
RunRequest parse_run(protobuf::Bytes message, size_t max_bytes);
SearchRequest parse_search(protobuf::Bytes message, size_t max_bytes);

// The strings of a Tensor, which point into `message`.
std::vector<std::string_view> parse_strings(protobuf::Bytes message);

}  // namespace hotrows
