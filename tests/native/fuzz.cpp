// This libFuzzer target treats its input as the bytes that follow the key on a lane, and runs each
// request in them. It also parses and runs the input as a SearchRequest. If HOTROWS_FUZZ_SEEDS
// names a folder, it first writes some valid inputs there.
#include <fstream>

#include "lanes/connection.h"
#include "support.h"

namespace {

using namespace hotrows;
using namespace hotrows::testing;
using lanes::RequestKind;

constexpr size_t kLimit = 1 << 18;

// Creates fresh tables. It is called again after any input that has written to them.
void make_tables(Engine& engine) {
  const Init init{.kind = InitKind::kUniform, .low = -1, .high = 1};
  const Optimizer adam{.kind = OptimizerKind::kAdam, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8};
  add_table(engine, "d", {3, 8, false, DType::kFloat32, Placement::kDevice, 0, init, adam});
  add_table(engine, "q", {3, 8, false, DType::kInt8, Placement::kDevice, 0, init, {}});
  add_table(engine, "k", {3, 0, false, DType::kFloat16, Placement::kDevice, 0, init, {}});
  add_table(engine, "s", {3, 0, true, DType::kFloat32, Placement::kDevice, 0, init, {}});
}

void write_seeds(const std::string& folder) {
  const auto wrap = [](int number, const std::string& inner) {
    return message([&](protobuf::Writer& out) { out.string(number, inner); });
  };
  const auto varint = [](int number, uint64_t value) {
    return message([&](protobuf::Writer& out) { out.varint(number, value); });
  };
  const std::string ids = wrap(kTensorInts, "\1\2\3"), lengths = wrap(kTensorInts, "\2\1"),
                    words = wrap(kTensorStrings, "key");
  const std::string bags = wrap(kOpBags, wrap(kBagsLengths, lengths) + varint(kBagsPaddingId, 2));
  const std::string queries = wrap(kInputArray, wrap(kTensorFloats, std::string(12, 1)));
  const std::vector<float> row = {1, 2, 3};
  const std::string seeds[] = {
      frame(RequestKind::kRows,
            request(kReadOpLookup, "d", {0, 7}) + request(kReadOpLookup, "k", {9})),
      frame(RequestKind::kRows,
            wrap(kOps, wrap(kReadOpPool, wrap(kOpTable, "q") + wrap(kOpIds, ids) + bags))),
      frame(RequestKind::kRead,
            wrap(kOps, wrap(kReadOpLookup, wrap(kOpTable, "s") + wrap(kOpIds, words)))),
      frame(RequestKind::kWrite, request(kWriteOpPut, "k", {5}, row) + wrap(kWriteRequestId, "id")),
      frame(RequestKind::kWrite, request(kWriteOpUpdate, "d", {5}, row)) +
          frame(RequestKind::kWrite, request(kWriteOpDelete, "k", {5})),
      frame(RequestKind::kStream,
            varint(kStreamId, 1) + wrap(kStreamRead, request(kReadOpLookup, "d", {1}))),
      search_request("q", {1, 2}, 3, Metric::kL2) + wrap(kSearchRequestExclude, ids) +
          wrap(kSearchRequestExcludeLengths, lengths),
      wrap(kSearchRequestTable, "s") + wrap(kSearchRequestQueries, queries) +
          varint(kSearchRequestK, 2) + wrap(kSearchRequestExclude, words),
  };
  for (size_t i = 0; i < std::size(seeds); ++i) {
    std::ofstream(folder + "/seed-" + std::to_string(i), std::ios::binary) << seeds[i];
  }
}

void run(Engine& engine, lanes::Frame frame) {
  lanes::Exchange exchange(engine, std::move(frame));
  exchange.validate();
  exchange.reserve();
  if (Job* job = exchange.job()) {
    engine.executor().submit(std::span(&job, 1), std::chrono::seconds(1));
    engine.executor().wait(*job);
  }
  require(exchange.build_reply(), "no table was switched");
  require(!exchange.error() || exchange.error() != std::string("Error"), "an error has no name");
  // The reply is copied so that the sanitizer checks every byte that would be sent.
  std::string reply;
  for (const iovec& buffer : exchange.unsent()) {
    reply.append(static_cast<const char*>(buffer.iov_base), buffer.iov_len);
  }
  require(reply.size() == sizeof(lanes::ReplyHeader) + exchange.header().size,
          "a reply's size is wrong");
}

void feed(Engine& engine, std::string_view bytes) try {
  static const lanes::ListenerConfig config{"", "key", true, kLimit};
  lanes::FrameReader reader(config, engine.staging());
  while (!bytes.empty()) {
    const std::span space = reader.free_space();
    const size_t count = std::min({space.size(), bytes.size(), 1 + bytes.size() % 97});
    memcpy(space.data(), bytes.data(), count);
    bytes.remove_prefix(count);
    if (auto whole = reader.advance(count); whole && whole->header.kind != RequestKind::kRelease) {
      run(engine, std::move(*whole));
    }
  }
} catch (const lanes::Malformed&) {
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  if (const char* folder = getenv("HOTROWS_FUZZ_SEEDS")) write_seeds(folder);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Engine engine(make_cpu_backend(), {kLimit, 16, 0.01});
  static uint64_t version = UINT64_MAX;
  if (std::exchange(version, engine.executor().version()) != version) make_tables(engine);
  const std::string bytes(reinterpret_cast<const char*>(data), size),
      key = frame(RequestKind::kKey, "key");
  feed(engine, key + bytes);
  // The body is also sent under a correct header. Otherwise most mutations that change its length
  // would be stopped by the frame reader.
  if (size > sizeof(lanes::RequestHeader)) {
    const auto kind = static_cast<RequestKind>(data[offsetof(lanes::RequestHeader, kind)]);
    feed(engine, key + frame(kind, bytes.substr(sizeof(lanes::RequestHeader))));
  }
  try {
    const Neighbours found = search(engine, bytes);
    message([&](protobuf::Writer& out) { write_neighbours(found, out); });
  } catch (const Error&) {
  }
  require(engine.admission().load().jobs == 0, "a request kept its place");
  return 0;
}
