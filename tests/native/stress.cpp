// This stress test runs readers, writers, misbehaving clients and searches at once on real lanes,
// while tables are replaced under write barriers. Its argument is the number of seconds to run.
#include <sys/socket.h>
#include <sys/un.h>

#include <random>

#include "lanes/server.h"
#include "support.h"

namespace {

using namespace hotrows;
using namespace hotrows::testing;
using lanes::ReplyStatus;
using lanes::RequestKind;
using Random = std::mt19937_64;

constexpr uint32_t kDim = 16, kRows = 4096;
const std::string kKey = "the key", kGreeting = "hello\n";
const TableSettings kDense{.dim = kDim, .num_rows = kRows, .init = {}, .optimizer = {.lr = 1}};

// Returns the abstract Unix socket address for clients or for workers.
sockaddr_un address(bool for_workers) {
  sockaddr_un named{AF_UNIX, {}};
  snprintf(named.sun_path + 1, sizeof named.sun_path - 1, "hotrows-%d-%d", getpid(), for_workers);
  return named;
}

// A `Client` is a blocking connection to one lane.
class Client {
 public:
  explicit Client(bool worker) {
    const sockaddr_un to = address(worker);
    if (connect(socket_.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to)) return;
    if (!worker) receive(kGreeting.size());
    send(frame(RequestKind::kKey, kKey));
  }

  void send(const std::string& bytes) {
    ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  std::string receive(size_t size) {
    std::string bytes(size, 0);
    bytes.resize(size ? std::max<ssize_t>(recv(socket_.get(), bytes.data(), size, MSG_WAITALL), 0)
                      : 0);
    return bytes;
  }
  // Sends a request and returns its reply, or nothing if the lane was closed.
  std::optional<std::pair<lanes::ReplyHeader, std::string>> call(const std::string& bytes) {
    send(bytes);
    lanes::ReplyHeader header;
    const std::string start = receive(sizeof header);
    if (start.size() < sizeof header) return std::nullopt;
    memcpy(&header, start.data(), sizeof header);
    std::string body = receive(header.size);
    if (body.size() < header.size) return std::nullopt;
    return std::pair(header, std::move(body));
  }

 private:
  FileDescriptor socket_{socket(AF_UNIX, SOCK_STREAM, 0), "socket"};
};

// One list in a hundred is long enough to be validated on another thread and to need many sends.
std::vector<int64_t> draw_ids(Random& random) {
  std::vector<int64_t> ids(random() % 100 ? 1 + random() % 200 : 150'000);
  for (int64_t& id : ids) id = random() % kRows;
  return ids;
}

std::atomic<bool> stopping{false}, draining{false};
std::atomic<uint64_t> reads{0}, steps{0}, hostile_connections{0}, searches{0};

// Each update adds 1 to every value of "counts", so a read must return equal values that include
// all acknowledged updates.
void read_counts(Random& random, uint64_t client) {
  for (Client lane(false); !stopping; ++reads) {
    const uint64_t least = steps;
    const auto ids = draw_ids(random);
    const auto reply =
        lane.call(frame(RequestKind::kRows,
                        request(kReadOpLookup, "counts", ids, {}, random() % 2 ? 8 : 3), client));
    if (!reply) return require(draining, "a reader's lane was ended");
    require(reply->first.status == ReplyStatus::kDone, reply->second.c_str());
    std::vector<float> rows(ids.size() * kDim);
    require(reply->second.size() == 4 + 4 * rows.size(), "a reply has the wrong size");
    memcpy(rows.data(), reply->second.data() + 4, 4 * rows.size());
    require(rows[0] >= least, "a read missed a write that was acknowledged");
    require(std::ranges::count(rows, rows[0]) == std::ssize(rows), "a read saw half of a write");
  }
}

void step_counts(Random&, uint64_t client) {
  std::vector<int64_t> ids(kRows);
  for (uint32_t id = 0; id < kRows; ++id) ids[id] = id;
  const auto step = request(kWriteOpUpdate, "counts", ids, std::vector<float>(kRows * kDim, -1));
  for (Client lane(true); !stopping; ++steps) {
    const auto reply = lane.call(frame(RequestKind::kWrite, step, client));
    require(reply && reply->first.status == ReplyStatus::kDone, "a write failed");
    lane.send(frame(RequestKind::kRelease, ""));
  }
}

// Grows, shrinks and reads tables that are being replaced.
void churn(Random& random, uint64_t client) {
  for (Client lane(true); !stopping;) {
    auto ids = draw_ids(random);
    const std::string frames[] = {
        frame(RequestKind::kWrite,
              request(kWriteOpPut, "keyed", ids, std::vector<float>(ids.size() * kDim, 1)), client),
        frame(RequestKind::kWrite, request(kWriteOpDelete, "keyed", ids), client),
        frame(RequestKind::kRead, request(kReadOpLookup, "keyed", ids), client),
        frame(RequestKind::kRows, request(kReadOpLookup, "cached", ids), client),
    };
    const auto reply = lane.call(frames[random() % 4]);
    require(reply && reply->first.status == ReplyStatus::kDone,
            "a request on a switched table failed");
  }
}

// Adds, deletes and reads strings. Each row of "words" is either absent or its string's number.
void churn_strings(Random& random, uint64_t client) {
  for (Client lane(true); !stopping;) {
    std::vector<std::string> words(1 + random() % 300);
    std::vector<float> numbers;
    for (std::string& word : words) {
      word = std::to_string(static_cast<int>(numbers.emplace_back(1 + random() % 1000)));
    }
    const auto write = random() % 2 ? request(kWriteOpPut, "words", words, numbers)
                                    : request(kWriteOpDelete, "words", words);
    auto reply = lane.call(
        random() % 2 ? frame(RequestKind::kWrite, write, client)
                     : frame(RequestKind::kRead, request(kReadOpLookup, "words", words), client));
    require(reply && reply->first.status == ReplyStatus::kDone, "a request with strings failed");
    reply = lane.call(frame(RequestKind::kRows, request(kReadOpLookup, "words", words), client));
    require(reply && reply->first.status == ReplyStatus::kDone, "a read of strings failed");
    for (size_t i = 0; i < words.size(); ++i) {
      float row;
      memcpy(&row, reply->second.data() + 4 + 4 * i, sizeof row);
      require(row == 0 || row == numbers[i], "a string read another's row");
    }
  }
}

// All rows of "counts" are equal at any one version, so every L2 distance between them must be 0.
void search_tables(Engine& engine) {
  for (Random random(0); !stopping; ++searches) {
    const Neighbours found = search(engine, search_request("counts", {0, 9}, 1024, Metric::kL2));
    require(std::ranges::count(found.scores, 0.0f) == 2048, "a search saw two versions");
    search(engine, search_request(random() % 2 ? "keyed" : "cached", {1}, 5, Metric::kCosine));
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 20));
  }
}

void misbehave(Random& random, uint64_t client) {
  std::deque<Client> lingering;
  for (; !stopping; ++hostile_connections) {
    const bool worker = random() % 2;
    const auto ids = draw_ids(random);
    std::string bytes =
        worker ? frame(RequestKind::kWrite, request(kWriteOpDelete, "keyed", ids), client)
               : frame(RequestKind::kRows, request(kReadOpLookup, "cached", ids), client,
                       random() % 2 * 60.0);
    if (random() % 4 == 0) bytes.resize(random() % bytes.size());
    if (random() % 4 == 0 && !bytes.empty())
      bytes[random() % std::min<size_t>(bytes.size(), 8)] ^= 1;
    if (random() % 8 == 0) bytes += "more";
    lingering.emplace_back(worker).send(bytes);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    if (random() % 2) lingering.pop_back();
    if (lingering.size() > 20) lingering.pop_front();
  }
}

}  // namespace

int main(int, char** arguments) {
  const auto end = Clock::now() + std::chrono::seconds(atoi(arguments[1]));
  Engine engine(make_cpu_backend(), {size_t{256} << 20, 1024, 600});
  const auto replace_tables = [&] {
    TableSettings keyed = kDense, cached = kDense;
    keyed.num_rows = 0;
    cached.placement = Placement::kHost;
    cached.cache_bytes = 32 << 10;
    add_table(engine, "keyed", keyed);
    add_table(engine, "cached", cached);
  };
  add_table(engine, "counts", kDense);
  add_table(engine, "words", {.dim = 1, .string_keys = true, .init = {}, .optimizer = {}});
  replace_tables();

  std::optional<lanes::LaneServer> open(std::in_place, engine, lanes::LaneOptions{3, 1000, 60});
  for (const bool for_workers : {false, true}) {
    FileDescriptor listener(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    const sockaddr_un at = address(for_workers);
    require(!bind(listener.get(), reinterpret_cast<const sockaddr*>(&at), sizeof at) &&
                !listen(listener.get(), 128),
            "cannot listen");
    open->listen(std::move(listener), {for_workers ? "" : kGreeting, kKey, for_workers,
                                       for_workers ? size_t{64} << 20 : lanes::kLargestRequest});
  }
  std::vector<std::jthread> threads;
  for (auto* work : {read_counts, read_counts, read_counts, step_counts, churn, churn,
                     churn_strings, churn_strings, misbehave, misbehave}) {
    threads.emplace_back([work, number = threads.size() + 1] {
      Random random(number);
      work(random, number);
    });
  }
  for (int i = 0; i < 2; ++i) threads.emplace_back(search_tables, std::ref(engine));
  while (Clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    engine.begin_write_barrier(60);
    replace_tables();
    engine.executor().end_write_barrier();
    open->counters();
  }
  draining = true;
  open->drain();
  for (int wait = 0; open->client_lanes() && wait < 100; ++wait) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  stopping = true;
  threads.clear();

  // One last write is still queued when the lanes close.
  engine.begin_write_barrier(60);
  Client late(true);
  late.send(frame(RequestKind::kWrite, request(kWriteOpDelete, "keyed", {1})));
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  open.reset();
  engine.executor().end_write_barrier();
  require(engine.admission().load().jobs == 0, "a request kept its place");
  require(reads && steps && hostile_connections && searches, "some clients never ran");
  printf("%lu reads, %lu steps, %lu hostile connections\n", reads.load(), steps.load(),
         hostile_connections.load());
}
