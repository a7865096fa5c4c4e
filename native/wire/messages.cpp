#include "wire/messages.h"

#include "base/format.h"
#include "wire/request_parser.h"

namespace hotrows {
namespace {

using protobuf::Bytes;
using protobuf::Reader;
using protobuf::Writer;

void parse_retry(Bytes message, Retry& retry) {
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      retry.epoch = in.fixed64();
    } else if (in.field() == 2) {
      retry.age = in.fixed_double();
    } else if (in.field() == 3) {
      retry.version = in.fixed64();
    } else {
      in.skip();
    }
  }
}

void write_result(const Op& op, Writer& out) {
  write_tensor(1, {op.dtype, op.shape, op.rows, op.bytes()}, out);
  if (op.has_absent_ids()) out.bytes(2, op.found, op.selection.count);
}

}  // namespace

Envelope parse_envelope(Bytes message) {
  Envelope envelope;
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      envelope.id = in.varint();
    } else if (in.field() == 2) {
      const double seconds = in.fixed_double();
      envelope.timeout = seconds == 0 ? INFINITY : seconds;
    } else if (in.field() >= 3 && in.field() <= 5) {
      if (envelope.body || envelope.run) protobuf::malformed("it holds more than one request");
      envelope.writes = in.field() == 4;
      (in.field() == 5 ? envelope.run : envelope.body) = in.bytes();
    } else {
      in.skip();
    }
  }
  return envelope;
}

void check_envelope(const Envelope& envelope) {
  if (!envelope.body) throw InvalidRequest("the stream request holds neither a read nor a write");
  if (!(envelope.timeout > 0)) {
    throw InvalidRequest(concat("timeout must be at least 0 seconds, not ", envelope.timeout));
  }
}

Request parse_request(Bytes message, bool writes, size_t max_bytes) {
  Request request{writes, {}};
  RequestParser parser(max_bytes, false);
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      if (request.ops.size() == kMaxOps) reject_op_count();
      request.ops.push_back(parser.op(in.bytes(), writes));
    } else if (writes && in.field() == 2) {
      request.write_id = in.string();
    } else if (writes && in.field() == 3) {
      parse_retry(in.bytes(), request.retry ? *request.retry : request.retry.emplace());
    } else if (writes && in.field() == 4) {
      request.digest = in.fixed64();
    } else {
      in.skip();
    }
  }
  return request;
}

ComputeRequest parse_compute(Bytes message, size_t max_bytes) {
  constexpr size_t kLargestOperator = 64 << 10;
  ComputeRequest request;
  RequestParser parser(max_bytes, true);
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      const std::string_view more = in.string();  // Messages merge by being joined.
      if (request.op.size() + more.size() > kLargestOperator) {
        throw InvalidRequest("the op's name and attributes are over the limit of 64 KiB");
      }
      request.op += more;
    } else if (in.field() == 2) {
      if (request.inputs.size() == kMaxInputs) {
        throw InvalidRequest(concat("the op's inputs are over the limit of ", kMaxInputs));
      }
      request.inputs.push_back(parser.input(in.bytes(), request.reads));
    } else {
      in.skip();
    }
  }
  return request;
}

RunRequest parse_run(Bytes message, size_t max_bytes) {
  RunRequest request;
  RequestParser parser(max_bytes, true);
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      request.model = in.string();
    } else if (in.field() == 2) {
      if (request.inputs.size() == kMaxOps) {
        throw InvalidRequest(concat("the model's inputs are over the limit of ", kMaxOps));
      }
      std::string_view& name = request.names.emplace_back();
      Bytes value;
      for (Reader entry(in.bytes()); entry.next();) {
        if (entry.field() == 1) {
          name = entry.string();
        } else if (entry.field() == 2) {
          value = entry.bytes();
        } else {
          entry.skip();
        }
      }
      request.inputs.push_back(parser.input(value, request.reads));
    } else {
      in.skip();
    }
  }
  return request;
}

void write_tensor(int field, const Output& tensor, Writer& out) {
  out.message(field, [&] {
    out.varint(1, static_cast<uint64_t>(tensor.dtype));
    for (int64_t extent : tensor.shape) out.varint(2, extent);
    if (tensor.shape.empty()) out.varint(kScalarField, true);
    out.pad(15, 64);  // So that a client can use the values where they arrive.
    out.bytes(3, tensor.data, tensor.bytes);
  });
}

void write_outputs(uint64_t version, std::span<const Output> outputs, Writer& out) {
  out.fixed64(1, version);
  for (const Output& output : outputs) write_tensor(2, output, out);
}

std::vector<std::string_view> parse_strings(Bytes message) {
  std::vector<std::string_view> strings;
  for (Reader in(message); in.next();) {
    if (in.field() == kStringsField) {
      strings.push_back(in.string());
    } else {
      in.skip();
    }
  }
  return strings;
}

std::vector<std::byte> encode_error(const Error& error) {
  const ErrorFields& fields = error.fields;
  const auto write = [&](Writer out) {
    const auto string = [&](int field, std::string_view value) {
      out.bytes(field, value.data(), value.size());
    };
    string(1, error.name());
    string(2, error.what());
    string(4, fields.reason);
    if (fields.table) string(5, *fields.table);
    if (fields.op) out.varint(6, *fields.op);
    if (fields.position) out.varint(7, *fields.position);
    if (fields.count) out.varint(8, *fields.count);
    if (fields.version) out.varint(9, *fields.version);
    string(10, fields.advice);
    return out.size();
  };
  std::vector<std::byte> message(write(Writer()));
  write(Writer(message.data()));
  return message;
}

void write_reply(const Job& job, std::optional<uint64_t> stream_id, Writer& out) {
  const bool writes = job.kind == JobKind::kWrite;
  const auto body = [&] {
    for (size_t i = 0; !writes && i < job.ops.size(); ++i)
      out.message(2, [&] { write_result(job.ops[i], out); });
    out.fixed64(1, job.version);  // Last, so that replies of one shape begin with the same bytes.
  };
  if (!stream_id) return body();
  out.varint(1, *stream_id);
  out.message(writes ? 4 : 3, body);
}

}  // namespace hotrows
