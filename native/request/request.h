// This file defines requests as they arrive, before validation. The types are the same for every
// transport, and none of their contents can be trusted.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "device/ranking.h"
#include "device/views.h"

namespace hotrows {

using Clock = std::chrono::steady_clock;

inline double to_seconds(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}
inline Clock::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// Returns the time that is `seconds` from now. `seconds` may be infinite.
inline Clock::time_point deadline_after(double seconds) {
  constexpr double kNever = 1e9;  // A much longer time would overflow the clock.
  if (!(seconds < kNever)) return Clock::time_point::max();
  return Clock::now() + from_seconds(std::max(seconds, 0.0));
}

inline constexpr size_t kMaxOps = 1024;
inline constexpr uint32_t kMaxDim = 16384;
inline constexpr size_t kMaxAxes = 32;
inline constexpr uint64_t kMaxIds = uint64_t{1} << 30;  // Positions in a request are 32-bit.
// These limit a request's work, which is its number of ids times their dim. A write cannot be
// stopped once it has been logged, so its limit is lower.
inline constexpr uint64_t kMaxValuesRead = uint64_t{1} << 36, kMaxValuesWritten = uint64_t{1} << 34;

// These are the values of the `op` label in metrics. A request is labelled with the kind of its
// ops, or with "read" or "write" if the kinds differ.
inline constexpr std::array kOpLabels = {kOpNames[0], kOpNames[1], kOpNames[2], kOpNames[3],
                                         kOpNames[4], "read",      "write"};
constexpr size_t op_label(std::optional<OpKind> kind, bool writes) {
  return kind ? static_cast<size_t>(*kind) : std::size(kOpNames) + writes;
}

// `Missing` says how an op treats an absent id. The values match the proto's enum.
enum class Missing : uint8_t { kInit, kError, kSkip };

// A `Tensor` is an array in a request. It usually points into memory that the sender owns.
struct Tensor {
  DType dtype = DType::kUnset;
  std::vector<int64_t> shape;  // An empty shape means a flat array, unless `scalar` is set.
  bool scalar = false;         // Only the inputs of dense ops and models can be scalars.
  // This points to the sender's bytes, which may be unaligned.
  std::span<const std::byte> data;
  bool on_device = false;
  // These hold values that were sent as a list of numbers instead of as `data`.
  std::vector<int64_t> ints;
  std::vector<float> floats;
  std::vector<std::string_view> strings;  // These point into the sender's bytes.
};

// An `OpRequest` is one op of a request, with the fields of all kinds of op.
struct OpRequest {
  // `Features` has the tables of a Features op, and either no stamps or one for each table.
  struct Features {
    std::vector<std::string> tables;
    std::vector<uint64_t> stamps;
  };

  OpKind kind = OpKind::kLookup;
  std::string table;
  // If this is set, it replaces `table` and `stamp`, and the op is a pool or an update.
  std::optional<Features> features;
  std::optional<Tensor> ids, values, lengths, offsets, weights;
  bool pooled = false;
  PoolingMode mode = PoolingMode::kSum;
  Missing missing = Missing::kInit;
  DType dtype = DType::kUnset;
  std::optional<int64_t> padding_id;
  std::optional<std::string> padding_key;
  std::optional<double> lr;
  uint64_t stamp = 0;

  std::span<const std::string> tables() const {
    return features ? std::span<const std::string>(features->tables) : std::span(&table, 1);
  }
};

// A `Retry` marks a write that was sent before and got no reply.
struct Retry {
  // The epoch of the server that the write was first sent to.
  uint64_t epoch = 0;
  double age = 0;        // The seconds since the first attempt.
  uint64_t version = 0;  // A version that the server had reached before the first attempt, or 0.
};

// A `Request` is a read or a write, made of ops that run together at one version.
struct Request {
  bool writes = false;
  std::vector<OpRequest> ops = {};
  std::string write_id = {};
  std::optional<Retry> retry = {};
  // If this is one shard's part of a write, this is the digest of the whole write.
  uint64_t digest = 0;
  // The transport sets this to the client whose share of the queue the request uses.
  uint64_t client = 0;
  // This is set if the rows that are read stay in device memory, as the input of a dense op, a
  // model or a search.
  bool rows_on_device = false;
  // This is the serialised message that the request was parsed from. A write is logged from it, so
  // it must outlive the write's job.
  std::span<const std::byte> message = {};
  // This is set if the tensors' bytes are already in staging memory that outlives the job and does
  // not change, so that they can be used without a copy.
  bool staged = false;
  // This exempts the request from the limits on message size and on the queue.
  bool unbounded = false;
  // This is set if the request still has the keys of all shards. It is validated and never run.
  bool unsplit = false;

  // Returns the number of ops, where each table of a Features op counts as one.
  size_t table_count() const {
    size_t count = 0;
    for (const OpRequest& op : ops) count += op.tables().size();
    return count;
  }
};

inline constexpr size_t kMaxInputs = 64;

// A `Stacked` is a range of consecutive read ops whose rows form one array.
struct Stacked {
  size_t first, count;
};
// An `Input` of a dense op or a model is omitted, or is an array, the index of the read op that
// supplies it, or a stack of read ops.
using Input = std::variant<std::monostate, Tensor, size_t, Stacked>;

// A `ComputeRequest` asks for one dense op. `reads` holds the read ops that its inputs refer to.
struct ComputeRequest {
  std::string op;  // A serialised Operator message.
  std::vector<Input> inputs;
  Request reads;
};

// A `RunRequest` asks for one run of a model. `reads` holds the read ops that its inputs refer to.
struct RunRequest {
  std::string_view model;
  std::vector<std::string_view> names;  // The name of each input.
  std::vector<Input> inputs;
  Request reads;
};

// A `SearchRequest` asks for the `k` nearest rows of a table to each query.
struct SearchRequest {
  std::string table;
  std::optional<Tensor> queries;
  // This has one op if the queries are read from a table instead of being given in `queries`. It
  // identifies the client in both cases.
  Request reads;
  int64_t k = 0;
  Metric metric = Metric::kDot;
  std::optional<Tensor> exclude, exclude_lengths;
  uint64_t stamp = 0;
};

}  // namespace hotrows
