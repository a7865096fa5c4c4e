// The hot messages of proto/hotrows/v1/hotrows.proto, whose field numbers this follows.
#pragma once

#include "base/errors.h"
#include "request/job.h"
#include "wire/protobuf.h"

namespace hotrows {

struct Output {
  DType dtype;
  std::span<const int64_t> shape;
  const void* data;
  size_t bytes;
};
void write_tensor(int number, const Output& tensor, protobuf::Writer& out);
// A ComputeReply.
void write_outputs(uint64_t version, std::span<const Output> outputs, protobuf::Writer& out);

// An Error message, without its `code`.
void write_error(const Error& error, protobuf::Writer& out);

// A job's ReadReply or WriteReply, inside a StreamReply if there is an id.
void write_reply(const Job& job, std::optional<uint64_t> stream_id, protobuf::Writer& out);

}  // namespace hotrows
