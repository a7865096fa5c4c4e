#include "wire/request_parser.h"

#include "base/format.h"
#include "request/validate.h"
#include "wire/fields.h"

namespace hotrows {
namespace {

using namespace field;
using protobuf::Bytes;
using protobuf::Reader;

template <class Enum>
Enum read_enum(Reader& in, Enum last, const char* what) {
  const uint64_t value = in.varint();
  if (value > static_cast<uint64_t>(last)) {
    throw InvalidRequest(concat("unknown ", what, " ", static_cast<int64_t>(value)));
  }
  return static_cast<Enum>(value);
}

// A `RequestParser` parses the ops, inputs and tensors that the different requests share. One
// parser serves one request, because it counts all of that request's listed ids against the size
// limit.
class RequestParser {
 public:
  RequestParser(size_t max_bytes, bool dense) : max_bytes_(max_bytes), dense_(dense) {}

  // Parses a ReadOp or a WriteOp, and appends it to the request.
  void add_op(Bytes message, Request& request) {
    count_op();
    const bool writes = request.writes;
    OpRequest* op = nullptr;
    for (Reader in(message); in.next();) {
      const bool features = in.field() == kOpFeatures;
      if (!features && in.field() > uint64_t(writes ? kWriteOpDelete : kReadOpPool)) continue;
      // OpKind lists the members of ReadOp and then those of WriteOp, in the proto's order.
      const int offset =
          writes ? int(OpKind::kPut) - kWriteOpPut : int(OpKind::kLookup) - kReadOpLookup;
      auto kind = static_cast<OpKind>(in.field() + offset);
      if (features) kind = writes ? OpKind::kUpdate : OpKind::kPool;
      // Protobuf merges a repeat of a oneof's member, and lets another member replace it.
      if (!op) {
        op = &request.ops.emplace_back();
      } else if (op->kind != kind || op->features.has_value() != features) {
        *op = {};
      }
      op->kind = kind;
      op->pooled |= features || kind == OpKind::kPool;
      if (features && !op->features) op->features.emplace();
      op_fields(in.bytes(), *op);
    }
    if (!op) throw InvalidRequest("an op is empty, or of a kind that this server does not know");
  }

  // Parses an Input, which is a ReadOp, an array or a stack. Its read ops are appended to `reads`.
  Input input(Bytes message, Request& reads) {
    std::optional<Tensor> array;
    std::optional<Stacked> stacked;
    bool is_op = false;
    for (Reader in(message); in.next();) {
      if (in.field() == kInputArray) {
        tensor(in.bytes(), array, true);
      } else if (in.field() == kInputStack) {
        if (!stacked) stacked = Stacked{reads.ops.size(), 0};
        stack(in.bytes(), reads);
        stacked->count = reads.ops.size() - stacked->first;
      } else {
        is_op |= in.field() <= kReadOpPool || in.field() == kOpFeatures;
      }
    }
    if (array.has_value() + stacked.has_value() + is_op > 1) {
      protobuf::malformed("an input is more than one of an array, a read op and a stack");
    }
    if (array) return std::move(*array);
    if (stacked) return *stacked;
    if (!is_op) return {};
    add_op(message, reads);
    return reads.ops.size() - 1;
  }

  void tensor(Bytes message, std::optional<Tensor>& target, bool may_be_scalar = false) {
    Tensor& t = target ? *target : target.emplace();
    const auto add_axis = [&](uint64_t extent) {
      // Keeping one axis too many is enough for validation to reject the shape.
      if (t.shape.size() <= kMaxAxes) t.shape.push_back(extent);
    };
    const auto add_int = [&](uint64_t value) {
      count_id();
      t.ints.push_back(value);
    };
    for (Reader in(message); in.next();) {
      if (in.field() == kTensorStrings) {
        count_id();
        t.strings.push_back(in.string());
        continue;
      }
      if (in.field() == kTensorDtype) t.dtype = read_enum(in, DType::kBool, "dtype");
      if (in.field() == kTensorShape) in.each_varint(add_axis);
      if (in.field() == kTensorData) t.data = in.bytes();
      if (in.field() == kTensorInts) in.each_varint(add_int);
      if (in.field() == kTensorFloats) in.each_float([&](float x) { t.floats.push_back(x); });
      if (in.field() == kTensorScalar) t.scalar = in.varint() && may_be_scalar;
    }
  }

 private:
  void stack(Bytes message, Request& reads) {
    for (Reader in(message); in.next();) {
      if (in.field() == kOps) add_op(in.bytes(), reads);
    }
  }

  // Parses an op of any kind, ignoring the fields that its kind does not have.
  void op_fields(Bytes message, OpRequest& op) {
    const bool put = op.kind == OpKind::kPut, update = op.kind == OpKind::kUpdate;
    const bool lookup = op.kind == OpKind::kLookup,
               has_padding = lookup || (update && !op.features);
    for (Reader in(message); in.next();) {
      if (in.field() == kOpTable && op.features) {
        if (!op.features->tables.empty()) count_op();
        op.features->tables.emplace_back(in.string());
      } else if (in.field() == kOpTable) {
        op.table = in.string();
      } else if (in.field() == kOpIds) {
        tensor(in.bytes(), op.ids, dense_ && lookup);
      } else if (in.field() == kOpMissing && !put && op.kind != OpKind::kDelete) {
        op.missing = read_enum(in, Missing::kSkip, "value of missing");
      } else if (in.field() == kOpDtype && (lookup || (op.features && !update))) {
        op.dtype = read_enum(in, DType::kString, "dtype");
      } else if (in.field() == kOpBags && (update || op.kind == OpKind::kPool)) {
        bags(in.bytes(), op);
      } else if (in.field() == kOpValues && (put || update)) {
        tensor(in.bytes(), op.values);
      } else if (in.field() == kOpLr && update) {
        op.lr = in.fixed_double();
      } else if (in.field() == kOpStamp && op.features) {
        in.each_fixed64([&](uint64_t stamp) { op.features->stamps.push_back(stamp); });
      } else if (in.field() == kOpStamp) {
        op.stamp = in.fixed64();
      } else if (in.field() == kOpPaddingId && has_padding) {
        op.padding_id = in.varint();
      } else if (in.field() == kOpPaddingKey && has_padding) {
        op.padding_key = in.string();
      }
    }
  }

  void bags(Bytes message, OpRequest& op) {
    op.pooled = true;
    for (Reader in(message); in.next();) {
      if (in.field() == kBagsLengths) tensor(in.bytes(), op.lengths);
      if (in.field() == kBagsOffsets) tensor(in.bytes(), op.offsets);
      if (in.field() == kBagsMode) op.mode = read_enum(in, PoolingMode::kMax, "mode");
      if (in.field() == kBagsWeights) tensor(in.bytes(), op.weights);
      if (in.field() == kBagsPaddingId) op.padding_id = in.varint();
      if (in.field() == kBagsPaddingKey) op.padding_key = in.string();
    }
  }

  void count_op() {
    if (++ops_ > kMaxOps) reject_op_count();
  }

  // Counts a listed id against the size limit, because one byte on the wire can take eight in
  // memory.
  void count_id() {
    if ((int_bytes_ += sizeof(int64_t)) > max_bytes_)
      reject_size("request", int_bytes_, max_bytes_);
  }

  const size_t max_bytes_;
  const bool dense_;
  size_t ops_ = 0, int_bytes_ = 0;
};

void parse_retry(Bytes message, Retry& retry) {
  for (Reader in(message); in.next();) {
    if (in.field() == kRetryEpoch) retry.epoch = in.fixed64();
    if (in.field() == kRetryAge) retry.age = in.fixed_double();
    if (in.field() == kRetryVersion) retry.version = in.fixed64();
  }
}

}  // namespace

Envelope parse_envelope(Bytes message) {
  Envelope envelope{.stream_id = 0};
  for (Reader in(message); in.next();) {
    if (in.field() == kStreamId) {
      envelope.stream_id = in.varint();
    } else if (in.field() == kStreamRequestTimeout) {
      const double seconds = in.fixed_double();
      envelope.timeout = seconds == 0 ? INFINITY : seconds;
    } else if (in.field() >= kStreamRead && in.field() <= kStreamRunModel) {
      if (envelope.body || envelope.run) protobuf::malformed("it holds more than one request");
      envelope.writes = in.field() == kStreamWrite;
      (in.field() == kStreamRunModel ? envelope.run : envelope.body) = in.bytes();
    }
  }
  return envelope;
}

Request parse_request(const Envelope& envelope, size_t max_bytes, uint64_t client) {
  if (!envelope.body) throw InvalidRequest("the stream request holds neither a read nor a write");
  if (!(envelope.timeout > 0)) {
    throw InvalidRequest(concat("timeout must be at least 0 seconds, not ", envelope.timeout));
  }
  const bool writes = envelope.writes;
  Request request{.writes = writes, .client = client, .message = *envelope.body};
  RequestParser parser(max_bytes, false);
  for (Reader in(request.message); in.next();) {
    if (in.field() == kOps) {
      parser.add_op(in.bytes(), request);
    } else if (writes && in.field() == kWriteRequestId) {
      request.write_id = in.string();
    } else if (writes && in.field() == kWriteRequestRetry) {
      parse_retry(in.bytes(), request.retry ? *request.retry : request.retry.emplace());
    } else if (writes && in.field() == kWriteRequestDigest) {
      request.digest = in.fixed64();
    }
  }
  return request;
}

ComputeRequest parse_compute(Bytes message, size_t max_bytes) {
  constexpr size_t kMaxOperatorBytes = 64 << 10;
  ComputeRequest request;
  RequestParser parser(max_bytes, true);
  for (Reader in(message); in.next();) {
    if (in.field() == kComputeRequestOp) {
      // Concatenating two serialised messages merges them, as protobuf requires for a field that
      // repeats.
      const std::string_view more = in.string();
      if (request.op.size() + more.size() > kMaxOperatorBytes) {
        throw InvalidRequest("the op's name and attributes are over the limit of 64 KiB");
      }
      request.op += more;
    } else if (in.field() == kComputeRequestInputs) {
      if (request.inputs.size() == kMaxInputs) {
        throw InvalidRequest(concat("the op's inputs are over the limit of ", kMaxInputs));
      }
      request.inputs.push_back(parser.input(in.bytes(), request.reads));
    }
  }
  return request;
}

RunRequest parse_run(Bytes message, size_t max_bytes) {
  RunRequest request;
  RequestParser parser(max_bytes, true);
  for (Reader in(message); in.next();) {
    if (in.field() == kRunModelRequestModel) {
      request.model = in.string();
    } else if (in.field() == kRunModelRequestInputs) {
      if (request.inputs.size() == kMaxOps) {
        throw InvalidRequest(concat("the model's inputs are over the limit of ", kMaxOps));
      }
      std::string_view& name = request.names.emplace_back();
      Bytes value;
      for (Reader entry(in.bytes()); entry.next();) {
        if (entry.field() == kMapEntryKey) name = entry.string();
        if (entry.field() == kMapEntryValue) value = entry.bytes();
      }
      request.inputs.push_back(parser.input(value, request.reads));
    }
  }
  return request;
}

SearchRequest parse_search(Bytes message, size_t max_bytes) {
  SearchRequest request;
  RequestParser parser(max_bytes, false);
  for (Reader in(message); in.next();) {
    if (in.field() == kSearchRequestTable) request.table = in.string();
    if (in.field() == kSearchRequestK) request.k = in.varint();
    if (in.field() == kSearchRequestMetric) request.metric = read_enum(in, Metric::kL2, "metric");
    if (in.field() == kSearchRequestExclude) parser.tensor(in.bytes(), request.exclude);
    if (in.field() == kSearchRequestExcludeLengths)
      parser.tensor(in.bytes(), request.exclude_lengths);
    if (in.field() == kSearchRequestStamp) request.stamp = in.fixed64();
    if (in.field() == kSearchRequestQueries) {
      if (request.queries || !request.reads.ops.empty()) {
        protobuf::malformed("it holds its queries twice");
      }
      Input queries = parser.input(in.bytes(), request.reads);
      const bool features = !request.reads.ops.empty() && request.reads.ops[0].features;
      if (features || std::holds_alternative<Stacked>(queries)) {
        throw InvalidRequest(
            concat("queries cannot be ", features ? "features" : "a stack",
                   ", whose shape is (batch, ops, dim); give an array, a lookup or a pool"));
      }
      if (Tensor* array = std::get_if<Tensor>(&queries)) request.queries = std::move(*array);
    }
  }
  return request;
}

std::vector<std::string_view> parse_strings(Bytes message) {
  std::vector<std::string_view> strings;
  for (Reader in(message); in.next();) {
    if (in.field() == kTensorStrings) strings.push_back(in.string());
  }
  return strings;
}

}  // namespace hotrows
