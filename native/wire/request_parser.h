// Parses the parts that requests share, by the field numbers of proto/hotrows/v1/hotrows.proto.
#pragma once

#include "base/errors.h"
#include "base/format.h"
#include "request/request.h"
#include "wire/protobuf.h"

namespace hotrows {

inline constexpr uint64_t kStringsField = 6, kScalarField = 7;

template <class Enum>
Enum read_enum(protobuf::Reader& in, Enum last, const char* what) {
  const uint64_t value = in.varint();
  if (value > static_cast<uint64_t>(last)) {
    throw InvalidRequest(concat("unknown ", what, " ", static_cast<int64_t>(value)));
  }
  return static_cast<Enum>(value);
}

class RequestParser {
  using Bytes = protobuf::Bytes;
  using Reader = protobuf::Reader;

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

}  // namespace hotrows
