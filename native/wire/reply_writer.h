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

// Writes an Error message, without its `code` field.
void write_error(const Error& error, protobuf::Writer& out);

// Writes a finished job's ReadReply or WriteReply, wrapped in a StreamReply if `stream_id` is set.
void write_reply(const Job& job, std::optional<uint64_t> stream_id, protobuf::Writer& out);

// Writes a finished read's results for a client's lane, in a form that the client can receive
// straight into its arrays. There are three parts: a uint32 for each op of the request, which is
// its dim plus kHasFound if some ids were absent; the rows of each op; and the `found` flags of the
// ops that have kHasFound. The SDK's side is in client/hotrows/_wire/lane_rows.py.
void write_rows(const Job& job, protobuf::Writer& out);
inline constexpr uint32_t kHasFound = uint32_t{1} << 31;

}  // namespace hotrows
