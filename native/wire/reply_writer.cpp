#include "wire/reply_writer.h"

#include "wire/fields.h"

namespace hotrows {
namespace {

using namespace field;
using protobuf::Writer;

void write_result(const OpGroup& group, Writer& out) {
  const Op& op = group.first();
  write_tensor(kReadResultRows, {op.dtype, op.shape, op.rows, group.bytes()}, out);
  if (group.has_absent_ids()) out.bytes(kReadResultFound, op.found, group.ids());
}

}  // namespace

void write_tensor(int number, const Output& tensor, Writer& out) {
  out.message(number, [&] {
    out.varint(kTensorDtype, static_cast<uint64_t>(tensor.dtype));
    for (int64_t extent : tensor.shape) out.varint(kTensorShape, extent);
    if (tensor.shape.empty()) out.varint(kTensorScalar, true);
    // The alignment lets a client use the values in its receive buffer without a copy.
    out.pad(kTensorPadding, 64);
    out.bytes(kTensorData, tensor.data, tensor.bytes);
  });
}

void write_error(const Error& error, Writer& out) {
  const ErrorFields& fields = error.fields;
  out.string(kErrorName, error.name());
  out.string(kErrorMessage, error.what());
  out.string(kErrorReason, fields.reason);
  if (fields.table) out.string(kErrorTable, *fields.table);
  if (fields.op) out.varint(kErrorOp, *fields.op);
  if (fields.position) out.varint(kErrorPosition, *fields.position);
  if (fields.count) out.varint(kErrorCount, *fields.count);
  if (fields.version) out.varint(kErrorVersion, *fields.version);
  out.string(kErrorAdvice, fields.advice);
}

void write_reply(const Job& job, std::optional<uint64_t> stream_id, Writer& out) {
  const bool writes = job.kind == JobKind::kWrite;
  const auto body = [&] {
    for (size_t i = 0; !writes && i < job.groups.size(); ++i)
      out.message(kReadReplyResults, [&] { write_result(job.groups[i], out); });
    // The version comes last, so that all replies of one shape begin with the same bytes.
    out.fixed64(kReplyVersion, job.version);
  };
  if (!stream_id) return body();
  out.varint(kStreamId, *stream_id);
  out.message(writes ? kStreamWrite : kStreamRead, body);
}

void write_rows(const Job& job, Writer& out) {
  for (const OpGroup& group : job.groups) {
    const uint32_t dim = group.first().shape.back() | (group.has_absent_ids() ? kHasFound : 0);
    out.raw(&dim, sizeof dim);
  }
  for (const OpGroup& group : job.groups) out.raw(group.first().rows, group.bytes());
  for (const OpGroup& group : job.groups) {
    if (group.has_absent_ids()) out.raw(group.first().found, group.ids());
  }
}

}  // namespace hotrows
