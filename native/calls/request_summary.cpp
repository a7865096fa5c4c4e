#include "calls/request_summary.h"

#include "wire/fields.h"

namespace hotrows {
namespace {

using namespace field;
using protobuf::Bytes;
using protobuf::Reader;

constexpr size_t kMaxFields = 16 * kMaxOps;
constexpr size_t kMaxTables = 8;

// A `Summary` collects the names and the sizes in a request. Its methods throw InvalidRequest if
// the message is malformed or has too many fields, and it then keeps what it has found so far.
class Summary {
 public:
  void add_request(Method method, Bytes message) {
    for (Reader in(message); next(in);) {
      switch (method) {
        case Method::kRead:
        case Method::kWrite:
          if (in.field() == kOps) add_op(in.bytes(), method == Method::kWrite);
          break;
        case Method::kSearch:
          if (in.field() == kSearchRequestTable) add_table(in.string());
          if (in.field() == kSearchRequestK) k_ = in.varint();
          if (in.field() == kSearchRequestQueries) query_values_ = add_input(in.bytes());
          break;
        case Method::kRunModel:
          if (in.field() == kRunModelRequestModel) model_ = in.string();
          if (in.field() == kRunModelRequestInputs) add_named_input(in.bytes());
          break;
        case Method::kCompute:
          if (in.field() == kComputeRequestOp) add_operator(in.bytes());
          if (in.field() == kComputeRequestInputs) add_input(in.bytes());
          break;
        case Method::kStream:
          if (in.field() == kStreamRead) add_request(Method::kRead, in.bytes());
          if (in.field() == kStreamWrite) add_request(Method::kWrite, in.bytes());
          if (in.field() == kStreamRunModel) add_request(Method::kRunModel, in.bytes());
          break;
      }
    }
  }

  std::string text() const {
    std::string out;
    if (model_) out += " model=" + quote(*model_);
    if (dense_op_) out += " dense_op=" + quote(*dense_op_);
    for (size_t i = 0; i < tables_.size(); ++i)
      out += (i ? "," : " tables=") + (i < kMaxTables ? quote(tables_[i]) : "...");
    if (ops_) out += concat(" ops=", ops_);
    if (ops_ && ids_) out += concat(" ids=", *ids_);
    if (query_values_) out += concat(" query_values=", *query_values_);
    if (k_) out += concat(" k=", *k_);
    return out;
  }

  // The counts would be too low if the rest of the message cannot be read.
  void forget_counts() { ops_ = 0; }

 private:
  void count_field() {
    if (++fields_ > kMaxFields) protobuf::malformed("it has too many fields to summarise");
  }
  bool next(Reader& in) {
    count_field();
    return in.next();
  }

  void add_table(std::string_view name) {
    if (tables_.size() <= kMaxTables && !std::ranges::count(tables_, name)) tables_.push_back(name);
  }

  // Adds a ReadOp or a WriteOp.
  void add_op(Bytes message, bool writes) {
    const uint64_t last_kind = writes ? kWriteOpDelete : kReadOpPool;
    for (Reader kind(message); next(kind);) {
      if (kind.field() > last_kind && kind.field() != kOpFeatures) continue;
      ++ops_;
      for (Reader in(kind.bytes()); next(in);) {
        if (in.field() == kOpTable) add_table(in.string());
        if (in.field() != kOpIds) continue;
        const auto count = count_values(in.bytes());
        ids_ = ids_ && count ? std::optional(*ids_ + *count) : std::nullopt;
      }
    }
  }

  // Adds an Input, and returns its number of values if it is an array.
  std::optional<uint64_t> add_input(Bytes message) {
    add_op(message, false);
    for (Reader in(message); next(in);) {
      if (in.field() == kInputArray) return count_values(in.bytes());
      if (in.field() == kInputStack) add_request(Method::kRead, in.bytes());
    }
    return std::nullopt;
  }

  void add_named_input(Bytes entry) {
    for (Reader in(entry); next(in);) {
      if (in.field() == kMapEntryValue) add_input(in.bytes());
    }
  }

  void add_operator(Bytes message) {
    for (Reader in(message); next(in);) {
      if (in.field() == kOperatorName) dense_op_ = in.string();
    }
  }

  // Returns a Tensor's number of values. It is unknown for a list that comes without a shape.
  std::optional<uint64_t> count_values(Bytes tensor) {
    std::optional<uint64_t> count;
    DType dtype = DType::kUnset;
    for (Reader in(tensor); next(in);) {
      if (in.field() == kTensorDtype) {
        dtype = static_cast<DType>(in.varint());
      } else if (in.field() == kTensorShape) {
        in.each_varint([&](uint64_t extent) {
          count_field();
          count = count.value_or(1) * extent;
        });
      } else if (in.field() == kTensorData) {
        return count ? *count : in.bytes().size() / size_of(dtype);
      } else if (in.field() != kTensorPadding) {
        return count;
      }
    }
    return count.value_or(0);
  }

  size_t fields_ = 0, ops_ = 0;
  std::vector<std::string_view> tables_;  // One more than kMaxTables shows that there are others.
  std::optional<std::string_view> model_, dense_op_;
  std::optional<uint64_t> ids_ = 0, query_values_;
  std::optional<int64_t> k_;
};

}  // namespace

std::string summarise_request(Method method, Bytes message) {
  Summary summary;
  try {
    summary.add_request(method, message);
  } catch (const InvalidRequest&) {
    summary.forget_counts();
  }
  return summary.text();
}

}  // namespace hotrows
