#include "wire/reply_writer.h"

#include "wire/fields.h"

namespace hotrows {
namespace {

using protobuf::Writer;

void write_result(const Op& op, Writer& out) {
  write_tensor(1, {op.dtype, op.shape, op.rows, op.bytes()}, out);
  if (op.has_absent_ids()) out.bytes(2, op.found, op.selection.count);
}

}  // namespace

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
