#include "wire/request_parser.h"

#include "base/format.h"
#include "request/validate.h"
#include "wire/fields.h"

namespace hotrows {
namespace {

using protobuf::Bytes;
using protobuf::Reader;

template <class Enum>
Enum read_enum(protobuf::Reader& in, Enum last, const char* what) {
  const uint64_t value = in.varint();
  if (value > static_cast<uint64_t>(last)) {
    throw InvalidRequest(concat("unknown ", what, " ", static_cast<int64_t>(value)));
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
      op_fields(in.bytes(), *op);
    }
    if (!op) throw InvalidRequest("an op is empty, or of a kind that this server does not know");
    return std::move(*op);
  }

  // An Input is a ReadOp with two more choices. Its read ops are added to `reads`.
  Input input(Bytes message, Request& reads) {
    std::optional<Tensor> array;
    std::optional<Stacked> stacked;
    bool is_op = false;
    for (Reader in(message); in.next();) {
      if (in.field() == 3) {
        tensor(in.bytes(), array, true);
      } else if (in.field() == 4) {
        if (!stacked) stacked = Stacked{reads.ops.size(), 0};
        stack(in.bytes(), reads);
        stacked->count = reads.ops.size() - stacked->first;
      } else {
        is_op |= in.field() < 3;
        in.skip();
      }
    }
    if (array.has_value() + stacked.has_value() + is_op > 1) {
      protobuf::malformed("an input is more than one of an array, a read op and a stack");
    }
    if (array) return std::move(*array);
    if (stacked) return *stacked;
    if (!is_op) return {};
    add_read(message, reads);
    return reads.ops.size() - 1;
  }

  void tensor(Bytes message, std::optional<Tensor>& target, bool may_be_scalar = false) {
    Tensor& t = target ? *target : target.emplace();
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

 private:
  void add_read(Bytes message, Request& reads) {
    if (reads.ops.size() == kMaxOps) reject_op_count();
    reads.ops.push_back(op(message, false));
  }

  void stack(Bytes message, Request& reads) {
    for (Reader in(message); in.next();) {
      in.field() == 1 ? add_read(in.bytes(), reads) : in.skip();
    }
  }

  // All kinds of op share their field numbers.
  void op_fields(Bytes message, OpRequest& op) {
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
      } else if (field == 8) {
        op.stamp = in.fixed64();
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
          op.mode = read_enum(in, PoolingMode::kMax, "mode");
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

  // A byte on the wire can become eight.
  void count_id() {
    if ((int_bytes_ += sizeof(int64_t)) > max_bytes_)
      reject_size("request", int_bytes_, max_bytes_);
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
    } else if (in.field() == 3) {
      retry.version = in.fixed64();
    } else {
      in.skip();
    }
  }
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
  constexpr size_t kMaxOperatorBytes = 64 << 10;
  ComputeRequest request;
  RequestParser parser(max_bytes, true);
  for (Reader in(message); in.next();) {
    if (in.field() == 1) {
      const std::string_view more = in.string();  // Messages merge by being joined.
      if (request.op.size() + more.size() > kMaxOperatorBytes) {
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

SearchRequest parse_search(Bytes message, size_t max_bytes) {
  SearchRequest request;
  RequestParser parser(max_bytes, false);
  for (Reader in(message); in.next();) {
    switch (in.field()) {
      case 1:
        request.table = in.string();
        break;
      case 2: {
        if (request.queries || !request.reads.ops.empty()) {
          protobuf::malformed("it holds its queries twice");
        }
        Input queries = parser.input(in.bytes(), request.reads);
        if (std::holds_alternative<Stacked>(queries)) {
          throw InvalidRequest(
              "queries cannot be a stack, whose shape is (batch, ops, dim); give an array, a "
              "lookup or a pool");
        }
        if (Tensor* array = std::get_if<Tensor>(&queries)) request.queries = std::move(*array);
        break;
      }
      case 3:
        request.k = in.varint();
        break;
      case 4:
        request.metric = read_enum(in, Metric::kL2, "metric");
        break;
      case 5:
        parser.tensor(in.bytes(), request.exclude);
        break;
      case 6:
        parser.tensor(in.bytes(), request.exclude_lengths);
        break;
      case 7:
        request.stamp = in.fixed64();
        break;
      default:
        in.skip();
    }
  }
  return request;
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

}  // namespace hotrows
