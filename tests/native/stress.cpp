// This stress test runs every kind of request and several kinds of misbehaving client at once on
// real lanes, while tables are replaced under write barriers. It does so in rounds, each of which
// ends with a drain. The later rounds have a log. Its argument is the number of seconds to run.
#include <fcntl.h>

#include <filesystem>

#include "client.h"

namespace {

using namespace hotrows;
using namespace hotrows::testing;
using namespace std::chrono_literals;
using lanes::ReplyStatus;

constexpr uint32_t kDim = 16, kRows = 4096, kWideDim = 1024;
constexpr int kRounds = 6;
const TableSettings kDense{.dim = kDim, .num_rows = kRows, .init = {}, .optimizer = {.lr = 1}};

// In an impatient round, the server disconnects even honest clients for being slow.
std::atomic<bool> stopping{false}, draining{false}, impatient{false};
std::atomic<uint64_t> reads{0}, steps{0}, unanswered_steps{0}, long_reads{0}, searches{0},
    dense_tasks{0}, denials{0}, hostile_requests{0}, hostile_handshakes{0};

// One list in fifty is long enough to be allocated and validated on another thread.
std::vector<int64_t> draw_ids(Random& random) {
  std::vector<int64_t> ids(random() % 50 ? 1 + random() % 3000 : 150'000);
  for (int64_t& id : ids) id = random() % kRows;
  return ids;
}

Port client_port(Random& random) { return random() % 2 ? Port::kPlain : Port::kTls; }
Port any_port(Random& random) { return random() % 3 ? client_port(random) : Port::kWorkers; }

// This update adds 1 to every value of "counts". It is large enough to have five parts.
const std::string kStep = [] {
  std::vector<int64_t> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  return request(kWriteOpUpdate, "counts", ids, std::vector<float>(kRows * kDim, -1));
}();

// Returns false if the lanes were closed, and fails if they should not have been.
bool answered(const Reply& reply, ReplyStatus expected = ReplyStatus::kDone) {
  if (reply.status == expected) return true;
  require(reply.status != ReplyStatus::kDone, "a request should have failed");
  require(reply.status != ReplyStatus::kError, reply.body.c_str());
  // On a busy machine, one part may be so late that the server does not run the request.
  require(impatient || (reply.status && (draining || reply.in_parts)),
          "a lane was closed without a reason");
  return false;
}

std::vector<float> floats_in(std::string_view bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Each function from here to `break_handshakes` is one client's life, and is called repeatedly.
constexpr int kCalls = 20;

// A read must return equal values that include all acknowledged updates.
void read_counts(Random& random, uint64_t number) {
  Client client(random, number, client_port(random), random() % 2 ? kReadKey : kWriteKey);
  for (int i = 0; i < kCalls && !stopping; ++i, ++reads) {
    const uint64_t least = steps;
    const auto ids = draw_ids(random);
    const Reply reply =
        client.call(Method::kRead, request(kReadOpLookup, "counts", ids, {}, random() % 2 ? 8 : 3));
    if (!answered(reply)) return;
    require(reply.body.size() == 4 + 4 * ids.size() * kDim, "a reply has the wrong size");
    const auto rows = floats_in(std::string_view(reply.body).substr(4));
    require(rows[0] >= least, "a read missed a write that was acknowledged");
    require(std::ranges::count(rows, rows[0]) == std::ssize(rows), "a read saw half of a write");
  }
}

// Pools one bag of "wide" in several slices. Its rows are equal and count that table's updates, so
// the sum is a multiple of the bag's size unless the slices saw different versions.
void pool_for_long(Random& random, uint64_t number) {
  constexpr uint32_t kBag = 32768;
  static const std::string pool = one_bag_request("wide", std::vector<int64_t>(kBag, 1));
  Client client(random, number, client_port(random));
  if (random() % 3 == 0) {  // This caller goes before its reply comes.
    client.send(frame(header_for(Method::kRead, pool, number), pool));
    std::this_thread::sleep_for(1ms * (random() % 100));
    return;
  }
  const Reply reply = client.call(Method::kRead, pool);
  if (!answered(reply)) return;
  for (const float sum : floats_in(std::string_view(reply.body).substr(4)))
    require(std::fmod(sum, kBag) == 0, "a long read saw two versions");
  ++long_reads;
  std::this_thread::sleep_for(1ms * (random() % 200));
}

void step_wide(Random& random, uint64_t number) {
  Client client(random, number, client_port(random));
  for (int i = 0; i < kCalls && !stopping; ++i) {
    // The value goes up and down, so that the sums stay exact.
    const std::vector<float> gradient(kWideDim, i % 2 ? 1 : -1);
    if (!answered(client.call(Method::kWrite, request(kWriteOpUpdate, "wide", {1}, gradient))))
      return;
  }
}

void step_counts(Random& random, uint64_t number) {
  const Port port = any_port(random);
  Client client(random, number, port);
  for (int i = 0; i < kCalls && !stopping; ++i, ++steps) {
    const Reply reply = client.call(Method::kWrite, kStep);
    unanswered_steps += !reply.status;
    if (!answered(reply)) return;
    if (port == Port::kWorkers) client.send(frame(lanes::kRelease, ""));
  }
}

void write_with_the_read_key(Random& random, uint64_t number) {
  Client client(random, number, client_port(random), kReadKey);
  for (int i = 0; i < 3; ++i, ++denials) {
    const Reply reply = client.call(Method::kWrite, kStep);
    if (!answered(reply, ReplyStatus::kError)) return;
    require(reply.body == kWriteDenial->encoded, "a write was denied with another error");
    std::this_thread::sleep_for(10ms);
  }
}

// Grows, shrinks and reads tables that are being replaced.
void churn(Random& random, uint64_t number) {
  Client client(random, number, any_port(random));
  for (int i = 0; i < kCalls && !stopping; ++i) {
    const auto ids = draw_ids(random);
    const bool writes = random() % 2, first = random() % 2;
    const std::string body =
        !writes ? request(kReadOpLookup, first ? "keyed" : "cached", ids)
        : first ? request(kWriteOpPut, "keyed", ids, std::vector<float>(ids.size() * kDim, 1))
                : request(kWriteOpDelete, "keyed", ids);
    if (!answered(client.call(writes ? Method::kWrite : Method::kRead, body))) return;
  }
}

// Adds, deletes and reads strings. Each row of "words" is either absent or its string's number.
void churn_strings(Random& random, uint64_t number) {
  Client client(random, number, client_port(random));
  for (int i = 0; i < kCalls && !stopping; ++i) {
    std::vector<std::string> words(1 + random() % 300);
    std::vector<float> numbers;
    for (std::string& word : words) {
      word = std::to_string(static_cast<int>(numbers.emplace_back(1 + random() % 1000)));
    }
    const auto write = random() % 2 ? request(kWriteOpPut, "words", words, numbers)
                                    : request(kWriteOpDelete, "words", words);
    if (!answered(client.call(Method::kWrite, write))) return;
    const Reply reply = client.call(Method::kRead, request(kReadOpLookup, "words", words));
    if (!answered(reply)) return;
    const auto rows = floats_in(std::string_view(reply.body).substr(4, 4 * words.size()));
    for (size_t at = 0; at < words.size(); ++at) {
      require(rows[at] == 0 || rows[at] == numbers[at], "a string read another's row");
    }
  }
}

// All rows of "counts" are equal at any one version, so every L2 distance between them must be 0.
void search_tables(Random& random, uint64_t number) {
  Client client(random, number, any_port(random));
  for (int i = 0; i < kCalls && !stopping; ++i, ++searches) {
    const Reply reply =
        client.call(Method::kSearch, search_request("counts", {0, 9}, 1024, Metric::kL2));
    if (!answered(reply)) return;
    require(reply.body.find(std::string(2048 * sizeof(float), 0)) != std::string::npos,
            "a search saw two versions");
    const auto switched =
        search_request(random() % 2 ? "keyed" : "cached", {1}, 5, Metric::kCosine);
    if (!answered(client.call(Method::kSearch, switched))) return;
    std::this_thread::sleep_for(1ms * (random() % 20));
  }
}

// Returns a request that is valid both for a model's run and for a dense op.
std::string dense_request(Random& random) {
  const auto ids = draw_ids(random);
  return wrap(kComputeRequestOp, "name") +
         wrap(kUnknownField,
              {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof ids[0]});
}

void run_dense_tasks(Random& random, uint64_t number) {
  // Two threads share a client's number, so that its tasks queue behind each other.
  Client client(random, 1000 + number / 2, any_port(random));
  for (int i = 0; i < kCalls && !stopping; ++i, ++dense_tasks) {
    const std::string body = dense_request(random);
    const Reply reply = client.call(random() % 2 ? Method::kCompute : Method::kRunModel, body);
    if (!answered(reply)) return;
    require(reply.body == body, "a task's request or its reply was damaged");
  }
}

// Closes lanes in a random order and at random moments, which cancels their requests.
void close_at_random(Random& random, std::vector<Lane>& open) {
  std::ranges::shuffle(open, random);
  if (random() % 10 == 0) std::this_thread::sleep_for(300ms);  // A timeout can then close them.
  for (; !open.empty(); open.pop_back()) std::this_thread::sleep_for(1us * (random() % 3000));
}

// Sends a request of any kind, which may be damaged or have no time left, and reads no reply.
void abandon_requests(Random& random, uint64_t number) {
  const std::pair<Method, std::string> requests[] = {
      {Method::kWrite, request(kWriteOpDelete, "keyed", draw_ids(random))},
      {Method::kRead, request(kReadOpLookup, "cached", draw_ids(random))},
      {Method::kSearch, search_request("cached", {1, 2, 3}, 100, Metric::kL2)},
      {Method::kCompute, dense_request(random)},
  };
  std::vector<Lane> open;
  for (int i = 0; i < 3; ++i, ++hostile_requests) {
    const auto& [method, body] = requests[random() % std::size(requests)];
    const Port port = any_port(random);
    auto header =
        header_for(method, body, number, port == Port::kWorkers ? 1 : 1 + random() % 4, random());
    if (random() % 4 == 0) header.timeout = 0;
    for (uint8_t part = 0; part < header.parts; ++part) {
      std::string bytes = frame(header, body, part);
      if (random() % 12 == 0) bytes[random() % 8] ^= 1;
      if (random() % 12 == 0) bytes.resize(1 + random() % bytes.size());
      if (random() % 12 == 0) bytes += "more";
      if (open.emplace_back(port).authenticate()) open.back().send_frame(bytes);
    }
  }
  close_at_random(random, open);
}

// Sends a step with one faulty part. The count at the end of the round shows that it never applied.
void spoil_one_part(Random& random, uint64_t number) {
  enum Fault { kMissing, kCutShort, kRepeated, kOtherSize, kOtherClient, kOtherKey, kFaults };
  const auto header = header_for(Method::kWrite, kStep, number, 2 + random() % 7, random());
  const auto fault = random() % kFaults, faulty = random() % header.parts;
  std::vector<Lane> open;
  for (uint8_t part = 0; part < header.parts; ++part) {
    const auto has = [&](Fault which) { return part == faulty && fault == which; };
    if (has(kMissing)) continue;
    auto own = header;
    own.size += has(kOtherSize);
    own.client += has(kOtherClient);
    std::string bytes = frame(own, kStep, (part + has(kRepeated)) % header.parts);
    if (has(kCutShort)) bytes.resize(1 + random() % (bytes.size() - 1));
    Lane& lane = open.emplace_back(client_port(random));
    if (lane.authenticate(has(kOtherKey) ? kReadKey : kWriteKey)) lane.send(bytes);
  }
  ++hostile_requests;
  close_at_random(random, open);
}

void break_handshakes(Random& random, uint64_t) {
  std::vector<Lane> open;
  std::string hello = client_hello();
  open.emplace_back(Port::kTls);  // This one stalls before its first byte.
  open.emplace_back(Port::kTls).send_plain(hello);
  open.emplace_back(Port::kTls).send_plain(hello.substr(0, random() % hello.size()));
  hello[random() % hello.size()] ^= 1 << random() % 8;
  open.emplace_back(Port::kTls).send_plain(hello);
  open.emplace_back(Port::kTls).send_plain(kWriteKey + frame(Method::kWrite, kStep).substr(0, 99));
  require(!open.emplace_back(Port::kTls).authenticate(kWriteKey, kUntrusted),
          "an untrusted certificate was accepted");
  if (open.emplace_back(Port::kTls).authenticate())
    open.back().send_plain(frame(Method::kWrite, kStep).substr(0, 99));
  if (open.emplace_back(client_port(random)).authenticate(std::string(lanes::kKeyBytes, 'x')))
    require(open.back().receive(1).empty(), "a wrong key was accepted");
  hostile_handshakes += open.size();
  close_at_random(random, open);
}

void replace_tables(Engine& engine) {
  TableSettings keyed = kDense, cached = kDense;
  keyed.num_rows = 0;
  cached.placement = Placement::kHost;
  cached.cache_bytes = 32 << 10;
  add_table(engine, "keyed", keyed);
  add_table(engine, "cached", cached);
}

void listen_on_all_ports(lanes::LaneServer& server) {
  for (const Port port : {Port::kPlain, Port::kTls, Port::kWorkers}) {
    FileDescriptor listener(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    const sockaddr_un at = address(port);
    require(!bind(listener.get(), reinterpret_cast<const sockaddr*>(&at), sizeof at) &&
                !listen(listener.get(), 512),
            "cannot listen");
    const bool for_workers = port == Port::kWorkers;
    lanes::ListenerConfig config{for_workers ? "" : kGreeting, kWriteKey, kReadKey, kWriteDenial,
                                 for_workers};
    const std::string& pem = kTrusted.pem;
    if (port == Port::kTls) config.tls = lanes::make_tls_context(pem, pem, pem);
    server.listen(std::move(listener), std::move(config));
  }
}

// Starts a log in a new folder, and returns that. The log is never read, so its header is blank.
std::filesystem::path open_log(Engine& engine) {
  std::string folder = std::filesystem::temp_directory_path() / "hotrows-stress-XXXXXX";
  require(mkdtemp(folder.data()), "cannot make a folder");
  const FileDescriptor directory(open(folder.c_str(), O_RDONLY), "open");
  const FileDescriptor file(openat(directory.get(), "log", O_CREAT | O_RDWR, 0600), "open");
  require(!ftruncate(file.get(), 4096), "cannot write the log");
  engine.begin_write_barrier(600);
  engine.log().open(directory.get(), "log", file.get(), /*sync_each_append=*/false);
  engine.executor().end_write_barrier();
  return folder;
}

// Returns the number of steps that have applied.
uint64_t count_steps(Engine& engine) {
  const std::string lookup = request(kReadOpLookup, "counts", {0});
  const auto job = engine.validate(engine.parse({std::as_bytes(std::span(lookup))}, 0), INFINITY);
  engine.run(*job);
  return *static_cast<const float*>(job->ops[0].rows);
}

void run_round(Scheduler& scheduler, int round, Clock::duration length) {
  Engine& engine = scheduler.engine();
  stopping = draining = false;
  impatient = round % 3 == 2;
  std::optional<lanes::LaneServer> server(std::in_place, scheduler,
                                          lanes::LaneOptions{3, 1000, impatient ? 0.02 : 600});
  listen_on_all_ports(*server);
  std::vector<std::jthread> threads;
  for (auto* live : {read_counts, read_counts, pool_for_long, step_wide, step_counts, step_counts,
                     write_with_the_read_key, churn, churn, churn_strings, churn_strings,
                     run_dense_tasks, run_dense_tasks, search_tables, search_tables,
                     abandon_requests, abandon_requests, spoil_one_part, break_handshakes}) {
    threads.emplace_back([live, round, number = threads.size() + 1] {
      lanes::block_sigpipe();
      for (Random random(100 * round + number); !draining;) live(random, number);
    });
  }
  for (const auto end = Clock::now() + length; Clock::now() < end;) {
    std::this_thread::sleep_for(20ms);
    engine.begin_write_barrier(600);
    replace_tables(engine);
    engine.executor().end_write_barrier();
    server->counters();
    scheduler.slow_requests().take();
  }
  draining = true;
  server->drain();
  for (int wait = 0; server->client_lanes(); ++wait) {
    require(wait < 12'000, "the drain did not end");
    std::this_thread::sleep_for(10ms);
  }
  stopping = true;
  threads.clear();

  // One last write is still queued when the lanes close.
  engine.begin_write_barrier(600);
  Lane late(Port::kWorkers);
  require(late.authenticate() && late.send_frame(frame(Method::kWrite, kStep)),
          "a worker was drained");
  std::this_thread::sleep_for(200ms);
  server.reset();
  engine.executor().end_write_barrier();
  require(engine.admission().load().jobs == 0, "a request kept its queue slot");
  const uint64_t applied = count_steps(engine);
  require(applied >= steps, "a write was acknowledged and did not apply");
  require(applied <= steps + unanswered_steps.exchange(0), "a write applied that should not have");
  steps = applied;
}

}  // namespace

int main(int, char** arguments) {
  Engine engine(make_cpu_backend(), {size_t{256} << 20, 1024, 600});
  add_table(engine, "counts", kDense);
  add_table(engine, "wide", {.dim = kWideDim, .num_rows = 2, .init = {}, .optimizer = {.lr = 1}});
  add_table(engine, "words", {.dim = 1, .string_keys = true, .init = {}, .optimizer = {}});
  replace_tables(engine);
  Scheduler scheduler(engine, /*slow_seconds=*/0);
  const std::jthread dense_thread([&] {
    for (Random random(0); Task* task = scheduler.dense().take();) {
      if (random() % 4 == 0) std::this_thread::sleep_for(2ms);
      echo(scheduler, *task);
    }
  });
  std::filesystem::path log_folder;
  for (int round = 0; round < kRounds; ++round) {
    if (round == kRounds / 2) log_folder = open_log(engine);
    run_round(scheduler, round, from_seconds(atof(arguments[1]) / kRounds));
  }
  std::filesystem::remove_all(log_folder);
  scheduler.dense().close();
  for (const auto& [count, what] : {std::pair{&reads, "reads"},
                                    {&steps, "steps"},
                                    {&long_reads, "long reads"},
                                    {&searches, "searches"},
                                    {&dense_tasks, "dense tasks"},
                                    {&denials, "denied writes"},
                                    {&hostile_requests, "abandoned or faulty requests"},
                                    {&hostile_handshakes, "broken handshakes"}}) {
    printf("%lu %s\n", count->load(), what);
    require(*count > 0, "some clients never ran");
  }
}
