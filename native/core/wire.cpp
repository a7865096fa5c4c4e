#include "core/wire.h"

#include "core/text.h"

namespace hotrows {
namespace {

using protobuf::Bytes;
using protobuf::Reader;
using protobuf::Writer;

constexpr uint64_t kStringsField = 6, kScalarField = 7;

template <class Enum>
Enum read_enum(Reader& in, Enum last, const char* what) {
  const uint64_t value = in.varint();
  if (value > static_cast<uint64_t>(last)) {
    throw InvalidRequest(text("unknown ", what, " ", static_cast<int64_t>(value)));
  }
  return static_cast<Enum>(value);
}

class RequestParser {
 public:
  RequestParser(size_t max_bytes, bool dense) : max_bytes_(max_bytes), dense_(dense) {}

  OpRequest op(Bytes message, bool writes) {
    std::optional<OpRequest> op;
    for (Reader in(message); in.next();) {
      if (in.field() > (writes ? 3 : 2)) {
        in.skip();
        continue;
      }
      const auto kind = static_cast<OpKind>((writes ? 2 : 0) + in.field() - 1);
      // Protobuf merges a repeat of a oneof's member, and lets another member replace it.
      if (!op || op->kind != kind) op.emplace();
      op->kind = kind;
      op->pooled |= kind == OpKind::kPool;
      fields(in.bytes(), *op);
    }
    if (!op) throw InvalidRequest("an op is empty, or of a kind that this server does not know");
    return std::move(*op);
  }

  // An Input is a ReadOp with one more choice.
  void input(Bytes message, ComputeRequest& request) {
    std::optional<Tensor> array;
    bool reads = false;
    for (Reader in(message); in.next();) {
      if (in.field() == 3) {
        tensor(in.bytes(), array, true);
      } else {
        reads |= in.field() < 3;
        in.skip();
      }
    }
    if (array && reads) protobuf::malformed("an input is both an array and a read op");
    auto& slot = request.inputs.emplace_back();
    if (array) slot = std::move(*array);
    if (!reads) return;
    slot = request.reads.ops.size();
    request.reads.ops.push_back(op(message, false));
  }

 private:
  // All kinds of op share their field numbers.
  void fields(Bytes message, OpRequest& op) {
    const bool put = op.kind == OpKind::kPut, update = op.kind == OpKind::kUpdate;
    for (Reader in(message); in.next();) {
      const uint64_t field = in.field();
      if (field == 1) {
        op.table = in.string();
      } else if (field == 2) {
        tensor(in.bytes(), op.ids, dense_ && op.kind == OpKind::kLookup);
      } else if (field == 3 && !put && op.kind != OpKind::kDelete) {
        op.missing = read_enum(in, Missing::kSkip, "value of missing");
      } else if (field == 4 && op.kind == OpKind::kLookup) {
        op.dtype = read_enum(in, DType::kString, "dtype");
      } else if (field == 5 && (update || op.kind == OpKind::kPool)) {
        bags(in.bytes(), op);
      } else if (field == 6 && (put || update)) {
        tensor(in.bytes(), op.values);
      } else if (field == 7 && update) {
        op.lr = in.fixed_double();
      } else {
        in.skip();
      }
    }
  }

  void bags(Bytes message, OpRequest& op) {
    op.pooled = true;
    for (Reader in(message); in.next();) {
      switch (in.field()) {
        case 1:
          tensor(in.bytes(), op.lengths);
          break;
        case 2:
          tensor(in.bytes(), op.offsets);
          break;
        case 3:
          op.mode = read_enum(in, Mode::kMax, "mode");
          break;
        case 4:
          tensor(in.bytes(), op.weights);
          break;
        case 5:
          op.padding_id = in.varint();
          break;
        case 6:
          op.padding_key = in.string();
          break;
        default:
          in.skip();
      }
    }
  }

  void tensor(Bytes message, std::optional<Tensor>& slot, bool may_be_scalar = false) {
    Tensor& t = slot ? *slot : slot.emplace();
    const auto add_axis = [&](uint64_t extent) {
      // One too many is enough for the checker to refuse it.
      if (t.shape.size() <= kMaxAxes) t.shape.push_back(extent);
    };
    const auto add_int = [&](uint64_t value) {
      count_id();
      t.ints.push_back(value);
    };
    for (Reader in(message); in.next();) {
      switch (in.field()) {
        case 1:
          t.dtype = read_enum(in, DType::kBool, "dtype");
          break;
        case 2:
          in.each_varint(add_axis);
          break;
        case 3:
          t.data = in.bytes();
          break;
        case 4:
          in.each_varint(add_int);
          break;
        case 5:
          in.each_float([&](float value) { t.floats.push_back(value); });
          break;
        case kStringsField:
          count_id();
          t.strings.push_back(in.string());
          break;
        case kScalarField:
          t.scalar = in.varint() && may_be_scalar;
          break;
        default:
          in.skip();
      }
    }
  }

  // A byte on the wire can become eight.
  void count_id() {
    if ((int_bytes_ += sizeof(int64_t)) > max_bytes_)
      refuse_size("request", int_bytes_, max_bytes_);
  }

  const size_t max_bytes_;
  const bool dense_;
  size_t int_bytes_ = 0;
};

void parse_retry(Bytes message, Retry& retry) {
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      retry.epoch = in.fixed64();
    } else if (in.field() == 2) {
      retry.age = in.fixed_double();
    } else {
      in.skip();
    }
  }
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

void write_result(const Op& op, Writer& out) {
  write_tensor(1, {op.dtype, op.shape, op.rows, op.bytes()}, out);
  if (op.lacks_some()) out.bytes(2, op.found, op.selection.count);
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
    } else if (in.field() == 3 || in.field() == 4) {
      if (envelope.body) protobuf::malformed("it holds more than one request");
      envelope.writes = in.field() == 4;
      envelope.body = in.bytes();
    } else {
      in.skip();
    }
  }
  return envelope;
}

void check_envelope(const Envelope& envelope) {
  if (!envelope.body) throw InvalidRequest("the stream request holds neither a read nor a write");
  if (!(envelope.timeout > 0)) {
    throw InvalidRequest(text("timeout must be at least 0 seconds, not ", envelope.timeout));
  }
}

Request parse_request(Bytes message, bool writes, size_t max_bytes) {
  Request request{writes, {}};
  RequestParser parser(max_bytes, false);
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      if (request.ops.size() == kMaxOps) refuse_op_count();
      request.ops.push_back(parser.op(in.bytes(), writes));
    } else if (writes && in.field() == 2) {
      request.write_id = in.string();
    } else if (writes && in.field() == 3) {
      parse_retry(in.bytes(), request.retry ? *request.retry : request.retry.emplace());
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
        throw InvalidRequest(text("the op's inputs are over the limit of ", kMaxInputs));
      }
      parser.input(in.bytes(), request);
    } else {
      in.skip();
    }
  }
  return request;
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
