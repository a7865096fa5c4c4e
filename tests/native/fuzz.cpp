// This libFuzzer target treats its input as the bytes that follow the key on lanes, and runs each
// request in them. The first byte chooses the rights of the lanes. If HOTROWS_FUZZ_SEEDS names a
// folder, it first writes some valid inputs there.
#include <sys/socket.h>

#include <fstream>
#include <list>

#include "lanes/connection.h"
#include "support.h"

namespace {

using namespace hotrows;
using namespace hotrows::testing;
using lanes::ReplyHeader;
using lanes::RequestHeader;

constexpr size_t kLimit = 1 << 18;
// The first byte of an input has two bits for each of four lanes in turn.
constexpr char kWriters = 0, kReaders = 0b01010101, kWorkers = static_cast<char>(0b10101010);

lanes::Rights rights_of(uint8_t choices, size_t lane) {
  const int choice = choices >> 2 * (lane % 4) & 3;
  return {choice == 2, choice == 1 ? kWriteDenial : nullptr};
}

// Creates fresh tables. It is called again after any input that has written to them.
void make_tables(Engine& engine) {
  const Init init{.kind = InitKind::kUniform, .low = -1, .high = 1};
  const Optimizer adam{.kind = OptimizerKind::kAdam, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8};
  add_table(engine, "d", {3, 8, false, DType::kFloat32, Placement::kDevice, 0, init, adam});
  add_table(engine, "q", {3, 8, false, DType::kInt8, Placement::kDevice, 0, init, {}});
  add_table(engine, "k", {3, 0, false, DType::kFloat16, Placement::kDevice, 0, init, {}});
  add_table(engine, "s", {3, 0, true, DType::kFloat32, Placement::kDevice, 0, init, {}});
  // A few of these rows make a reply that has several parts.
  add_table(engine, "w", {8192, 2, false, DType::kFloat32, Placement::kDevice, 0, {}, {}});
}

// Returns the frames of all parts of a request, starting with part `first`.
std::string frames(const RequestHeader& header, const std::string& body, size_t first = 0) {
  std::string all;
  for (size_t i = 0; i < header.parts; ++i) all += frame(header, body, (first + i) % header.parts);
  return all;
}

void write_seeds(const std::string& folder) {
  const auto varint = [](int number, uint64_t value) {
    return message([&](protobuf::Writer& out) { out.varint(number, value); });
  };
  const auto in_parts = [](Method method, const std::string& body, uint8_t parts) {
    return frames(header_for(method, body, 1, parts, 9), body);
  };
  const std::string ids = wrap(kTensorInts, "\1\2\3"), lengths = wrap(kTensorInts, "\2\1"),
                    words = wrap(kTensorStrings, "key");
  const std::string bags = wrap(kOpBags, wrap(kBagsLengths, lengths) + varint(kBagsPaddingId, 2));
  const std::string array = wrap(kInputArray, wrap(kTensorFloats, std::string(12, 1)));
  const std::string pool = wrap(kReadOpPool, wrap(kOpTable, "q") + wrap(kOpIds, ids) + bags);
  const std::string run =
      wrap(kRunModelRequestModel, "m") +
      wrap(kRunModelRequestInputs,
           wrap(kMapEntryKey, "x") + wrap(kMapEntryValue, wrap(kInputStack, wrap(kOps, pool))));
  const std::vector<float> row = {1, 2, 3};
  const std::string put = request(kWriteOpPut, "k", {5}, row) + wrap(kWriteRequestId, "id");
  const std::string seeds[] = {
      kWriters + frame(Method::kRead,
                       request(kReadOpLookup, "d", {0, 7}) + request(kReadOpLookup, "k", {9})),
      kReaders + frame(Method::kRead, wrap(kOps, pool)),
      kReaders + in_parts(Method::kRead, request(kReadOpLookup, "w", {0, 1, 1, 0, 1}), 3),
      kWriters + in_parts(Method::kWrite, put, 8),
      kReaders + frame(Method::kWrite, put),
      kWriters + frame(Method::kWrite, request(kWriteOpUpdate, "d", {5}, row)) +
          frame(Method::kWrite, request(kWriteOpDelete, "k", {5})),
      kWriters + frame(Method::kSearch, search_request("q", {1, 2}, 3, Metric::kL2) +
                                            wrap(kSearchRequestExclude, ids) +
                                            wrap(kSearchRequestExcludeLengths, lengths)),
      kWriters + frame(Method::kSearch,
                       wrap(kSearchRequestTable, "s") + wrap(kSearchRequestQueries, array) +
                           varint(kSearchRequestK, 2) + wrap(kSearchRequestExclude, words)),
      kReaders + frame(Method::kRunModel, run),
      kWriters + in_parts(Method::kCompute,
                          wrap(kComputeRequestOp, "op") + wrap(kComputeRequestInputs, array), 2),
      kWorkers +
          frame(Method::kRead,
                wrap(kOps, wrap(kReadOpLookup, wrap(kOpTable, "s") + wrap(kOpIds, words)))) +
          frame(lanes::kRelease, ""),
      kWorkers + frame(Method::kStream,
                       varint(kStreamId, 1) + wrap(kStreamRead, request(kReadOpLookup, "d", {1}))),
      kWorkers + frame(Method::kStream, varint(kStreamId, 2) + wrap(kStreamWrite, put)),
      kWorkers + frame(Method::kStream, varint(kStreamId, 3) + wrap(kStreamRunModel, run)),
  };
  for (size_t i = 0; i < std::size(seeds); ++i) {
    std::ofstream(folder + "/seed-" + std::to_string(i), std::ios::binary) << seeds[i];
  }
}

// A `Lane` is the server's end of a pair of sockets, together with the client's end.
struct Lane {
  explicit Lane(lanes::Rights rights) : Lane(make_pair(), std::move(rights)) {}

  // Sends bytes from the front of `input` until `step` says that it has all `size` of them. Returns
  // false if the input ends first.
  bool receive(bool (lanes::LaneConnection::*step)(), size_t size, std::string_view& input) {
    while (!(server.*step)()) {
      require(size > 0, "a lane wants more than its part");
      if (input.empty()) return false;
      const size_t piece = size > 4096 ? 50'000 : 1 + input.size() % 397;
      const ssize_t count =
          send(client.get(), input.data(), std::min({size, input.size(), piece}), 0);
      require(count > 0, "a lane did not read what had arrived");
      input.remove_prefix(count);
      size -= count;
    }
    require(size == 0, "a lane took less than its part");
    return true;
  }

  // Returns the header and the part of the reply that this lane sends.
  std::string reply() {
    std::string bytes;
    static char piece[1 << 16];
    server.start_reply();
    for (bool sent = false; !sent;) {
      sent = server.send();
      for (ssize_t count; (count = recv(client.get(), piece, sizeof piece, 0)) > 0;) {
        bytes.append(piece, count);
      }
    }
    return bytes;
  }

  FileDescriptor client;
  lanes::LaneConnection server;

 private:
  Lane(std::array<int, 2> ends, lanes::Rights rights)
      : client(ends[0], "socketpair"),
        server({FileDescriptor(ends[1], "socketpair"), nullptr}, std::move(rights)) {}

  static std::array<int, 2> make_pair() {
    std::array<int, 2> ends{-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data());
    return ends;
  }
};

void run(Scheduler& scheduler, Exchange& exchange) {
  exchange.validate();
  exchange.reserve();
  Exchange::submit(std::array{&exchange}, std::chrono::seconds(1));
  if (scheduler.dense().size()) echo(scheduler, *scheduler.dense().take());
  exchange.wait();
  require(exchange.collect(), "no table was switched");
  require(!exchange.failure() || exchange.failure()->name != "Error", "an error has no name");
}

// Runs a complete request, and checks what its lanes send. They are then idle again.
void answer(Scheduler& scheduler, std::list<Lane>& open,
            std::shared_ptr<lanes::Transfer> transfer) {
  const uint64_t version = scheduler.engine().executor().version();
  run(scheduler, transfer->exchange());
  transfer->publish_reply();
  ReplyHeader header{};
  size_t total = 0;
  for (Lane& lane : open) {
    if (lane.server.transfer != transfer) continue;
    require(!lane.server.rights.write_denial || scheduler.engine().executor().version() == version,
            "the read key wrote");
    const std::string bytes = lane.reply();
    require(bytes.size() >= sizeof header, "a reply has no header");
    memcpy(&header, bytes.data(), sizeof header);
    require(header.label < kRequestLabels.size(), "a reply's label is unknown");
    total += bytes.size() - sizeof header;
    lane.server.transfer.reset();
  }
  require(total == header.size, "the parts of a reply do not add up to its size");
}

// Sends each frame on the first lane that is idle, and takes the steps that an I/O thread would.
void feed(Scheduler& scheduler, uint8_t rights, std::string_view input) {
  static const int event_fd = scheduler.engine().executor().make_event_fd();
  lanes::Transfers transfers(scheduler);
  std::list<Lane> open;
  for (size_t opened = 0; !input.empty();) {
    auto lane = std::ranges::find_if(open, [](Lane& each) { return !each.server.transfer; });
    if (lane == open.end()) lane = open.emplace(lane, rights_of(rights, opened++));
    lanes::LaneConnection& server = lane->server;
    const lanes::AddressedHeader& header = server.header;
    // The input has no addresses, so that it means the same on a client's lane and on a worker's.
    if (input.size() < sizeof(RequestHeader)) return;
    std::string frame(input.substr(0, sizeof(RequestHeader)));
    input.remove_prefix(frame.size());
    if (server.rights.is_worker) frame.resize(sizeof header, 'a');
    std::string_view unsent = frame;
    if (!lane->receive(&lanes::LaneConnection::receive_header, frame.size(), unsent)) return;
    if (server.rights.is_worker && header.method == lanes::kRelease) continue;
    try {
      server.transfer = transfers.join(header, server.rights, event_fd);
    } catch (const lanes::Malformed&) {
      open.erase(lane);
      continue;
    }
    server.transfer->allocate();
    const auto [first, last] = lanes::range_of_part(header.size, header.part, header.parts);
    if (!lane->receive(&lanes::LaneConnection::receive_body, last - first, input))
      return require(server.transfer->abandon(), "an incomplete request ran");
    if (server.transfer->complete_part()) answer(scheduler, open, server.transfer);
  }
}

// Sends the input's body under correct headers. Otherwise most mutations that change its length
// would not reach the parsers.
void feed_repaired(Scheduler& scheduler, uint8_t rights, std::string_view input) {
  RequestHeader given;
  memcpy(&given, input.data(), sizeof given);
  std::string body(input.substr(sizeof given));
  const uint8_t parts = std::clamp<uint8_t>(given.parts, 1, lanes::kMaxParts);
  // An unknown field moves the body to where one part ends and the next begins.
  if (parts > 1) body = wrap(kUnknownField, std::string(0xFFFF - given.transfer % 256, 0)) + body;
  feed(scheduler, rights, frames(header_for(given.method, body, 1, parts), body, given.part));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  if (const char* folder = getenv("HOTROWS_FUZZ_SEEDS")) write_seeds(folder);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Engine engine(make_cpu_backend(), {kLimit, 16, 0.01});
  static Scheduler scheduler(engine, /*slow_seconds=*/0);  // Every request is described.
  static uint64_t version = UINT64_MAX;
  if (size == 0) return 0;
  if (version != engine.executor().version()) make_tables(engine);
  version = engine.executor().version();
  const std::string_view input(reinterpret_cast<const char*>(data) + 1, size - 1);
  feed(scheduler, data[0], input);
  if (input.size() > sizeof(RequestHeader)) feed_repaired(scheduler, data[0], input);
  require(engine.admission().load().jobs == 0, "a request kept its queue slot");
  for (const std::string& line : scheduler.slow_requests().take().first) {
    require(std::ranges::all_of(line, [](char c) { return c >= ' ' && c <= '~'; }),
            "a line of the log is not plain text");
  }
  return 0;
}
