// A request as its sender put it. It knows no transport, and nothing in it is trusted.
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

// `seconds` may be infinite.
inline Clock::time_point deadline_after(double seconds) {
  constexpr double kNever = 1e9;  // Much more would overflow the clock.
  if (!(seconds < kNever)) return Clock::time_point::max();
  return Clock::now() + from_seconds(std::max(seconds, 0.0));
}

inline constexpr size_t kMaxOps = 1024;
inline constexpr uint32_t kMaxDim = 16384;
inline constexpr size_t kMaxAxes = 32;
inline constexpr uint64_t kMaxIds = uint64_t{1} << 30;  // Positions in a request are 32-bit.

// What metrics call a request: the kind of its ops, or else whether it writes.
inline constexpr std::array kOpLabels = {kOpNames[0], kOpNames[1], kOpNames[2], kOpNames[3],
                                         kOpNames[4], "read",      "write"};
constexpr size_t op_label(std::optional<OpKind> kind, bool writes) {
  return kind ? static_cast<size_t>(*kind) : std::size(kOpNames) + writes;
}

// The values are the proto's.
enum class Missing : uint8_t { kInit, kError, kSkip };

struct Tensor {
  DType dtype = DType::kUnset;
  std::vector<int64_t> shape;  // Empty means flat, unless it is a scalar.
  bool scalar = false;         // For dense ops alone.
  // The sender's own bytes, at any alignment.
  std::span<const std::byte> data;
  bool on_device = false;
  // Values that came as a list of numbers, in place of `data`.
  std::vector<int64_t> ints;
  std::vector<float> floats;
  std::vector<std::string_view> strings;  // In the sender's own bytes.
};

struct OpRequest {
  OpKind kind = OpKind::kLookup;
  std::string table;
  std::optional<Tensor> ids, values, lengths, offsets, weights;
  bool pooled = false;
  PoolingMode mode = PoolingMode::kSum;
  Missing missing = Missing::kInit;
  DType dtype = DType::kUnset;
  std::optional<int64_t> padding_id;
  std::optional<std::string> padding_key;
  std::optional<double> lr;
  uint64_t stamp = 0;
};

// Says that a write was sent before, and not answered.
struct Retry {
  uint64_t epoch = 0;
  double age = 0;        // Seconds.
  uint64_t version = 0;  // That the server had reached before, or 0.
};

struct Request {
  bool writes = false;
  std::vector<OpRequest> ops = {};
  std::string write_id = {};
  std::optional<Retry> retry = {};
  uint64_t digest = 0;  // Of the whole write, if this is one shard's part of it.
  uint64_t client = 0;  // Whose share of the queue it counts against. The transport says.
  bool rows_on_device =
      false;  // Whether a read's results go to the device's memory, for a dense op.
  // Of a write, the WriteRequest that it was parsed from, which must outlive its job.
  std::span<const std::byte> message = {};
  // Whether its tensors' bytes are in staging memory that outlives its job, and do not change.
  bool staged = false;
  bool unbounded = false;  // Whether it is free of the limits on messages and on the queue.
  bool unsplit = false;    // Whether it has the keys of all shards, and so is only to be checked.
};

inline constexpr size_t kMaxInputs = 64;

// Consecutive read ops, whose rows form one array.
struct Stacked {
  size_t first, count;
};
// It is left out, or is an array, or the result of the read op at that place, or of several.
using Input = std::variant<std::monostate, Tensor, size_t, Stacked>;

struct ComputeRequest {
  std::string op;  // An Operator message.
  std::vector<Input> inputs;
  Request reads;
};

struct RunRequest {
  std::string_view model;
  std::vector<std::string_view> names;  // Of the inputs.
  std::vector<Input> inputs;
  Request reads;
};

// As its sender put it.
struct SearchRequest {
  std::string table;
  std::optional<Tensor> queries;
  Request reads;  // In place of `queries`, one op. It names the client in either case.
  int64_t k = 0;
  Metric metric = Metric::kDot;
  std::optional<Tensor> exclude, exclude_lengths;
  uint64_t stamp = 0;
};

}  // namespace hotrows
