// The hot messages of proto/hotrows/v1/hotrows.proto, whose field numbers this follows.
#pragma once

#include "base/errors.h"
#include "request/job.h"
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

struct Output {
  DType dtype;
  std::span<const int64_t> shape;
  const void* data;
  size_t bytes;
};
void write_tensor(int field, const Output& tensor, protobuf::Writer& out);
// A ComputeReply.
void write_outputs(uint64_t version, std::span<const Output> outputs, protobuf::Writer& out);

// The strings of a Tensor, which point into `message`.
std::vector<std::string_view> parse_strings(protobuf::Bytes message);

// An Error message, without its `code`.
std::vector<std::byte> encode_error(const Error& error);

// A job's ReadReply or WriteReply, inside a StreamReply if there is an id.
void write_reply(const Job& job, std::optional<uint64_t> stream_id, protobuf::Writer& out);

}  // namespace hotrows
