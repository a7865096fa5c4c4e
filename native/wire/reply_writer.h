// This file serialises the replies that carry tensors, and errors, as the messages of
// proto/hotrows/v1/hotrows.proto.
#pragma once

#include "base/errors.h"
#include "request/job.h"
#include "wire/protobuf.h"

namespace hotrows {

// An `Output` refers to an array in host memory that is to be written as a Tensor message.
struct Output {
  DType dtype;
  std::span<const int64_t> shape;
  const void* data;
  size_t bytes;
};
// Writes a Tensor as the field with the given number.
void write_tensor(int number, const Output& tensor, protobuf::Writer& out);
// Writes a ComputeReply.
void write_outputs(uint64_t version, std::span<const Output> outputs, protobuf::Writer& out);

// Writes an Error message, without its `code` field.
void write_error(const Error& error, protobuf::Writer& out);

// Writes a finished job's ReadReply or WriteReply, wrapped in a StreamReply if `stream_id` is set.
void write_reply(const Job& job, std::optional<uint64_t> stream_id, protobuf::Writer& out);

}  // namespace hotrows
