#include "lanes/io_thread.h"

#include <sys/eventfd.h>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

using namespace std::chrono_literals;

// The thread drives the Executor for at most this long before it polls its sockets again.
constexpr auto kDriveTime = 60us;
// Before it sleeps, the thread spins for kJobSpin while jobs are running. It spins for kLinger
// after a reply if the previous request arrived within that time of the reply before it.
constexpr auto kJobSpin = 300us, kLinger = 200us;
constexpr auto kTimeoutCheckInterval = 250ms;
constexpr auto kKeyTimeout = 10s;
// A client that has read nothing for this long is disconnected if the queue is over half full.
constexpr auto kStallTimeout = 1500ms;
constexpr size_t kMaxPartialRequestBytes = 16 * kLargestRequest;

}  // namespace

IoThread::IoThread(Engine& engine, Clock::duration send_time)
    : engine_(engine), send_time_(send_time) {
  poller_.add(event_fd_, nullptr);
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "hotrows-lanes");
}

IoThread::~IoThread() {
  stopping_ = true;
  eventfd_write(event_fd_, 1);
  thread_.join();
  validation_thread_.reset();
  for (LaneConnection* lane : running_) engine_.executor().withdraw(*lane->exchange->job());
  for (LaneConnection* lane : running_) engine_.executor().wait(*lane->exchange->job());
}

void IoThread::adopt(FileDescriptor socket, const ListenerConfig& config) {
  std::lock_guard lock(mutex_);
  adopted_.push_back(
      std::make_unique<LaneConnection>(std::move(socket), config, engine_.staging()));
  client_lanes_ += !config.for_workers;
  eventfd_write(event_fd_, 1);
}

void IoThread::drain() {
  draining_ = true;
  eventfd_write(event_fd_, 1);
}

LaneCounters IoThread::counters() const {
  std::lock_guard lock(mutex_);
  return counters_;
}

template <class Change>
void IoThread::count(const LaneConnection& lane, Change change) {
  if (lane.config.for_workers) return;
  std::lock_guard lock(mutex_);
  change(counters_);
}

// Runs `work` for one connection. Any error closes that connection and affects no other.
template <class Work>
void IoThread::run_guarded(LaneConnection& lane, Work work) try {
  work();
} catch (const PeerClosed&) {
  close(lane);
} catch (const WrongKey& error) {
  count(lane, [](LaneCounters& counters) { ++counters.errors["Denied"]; });
  disconnect(lane, "malformed", error.what());
} catch (const Malformed& error) {
  disconnect(lane, "malformed", error.what());
} catch (const std::exception&) {
  // Memory ran out or the device failed. The client falls back to gRPC, which reports the cause.
  close(lane);
}

void IoThread::run() {
  for (auto moved = Clock::now(); !stopping_;) {
    const auto now = Clock::now();
    const bool spins =
        running_.empty() ? lingers_ && now - last_reply_ < kLinger : now - moved < kJobSpin;
    if (poll_once(spins ? 0 : time_to_sleep())) {
      moved = Clock::now();
    } else if (spins) {
      // With few cores, the thread that this one waits for may need the core.
      std::this_thread::yield();
    }
    if (!waiting_on_client_.empty() && now - timeouts_checked_ > kTimeoutCheckInterval)
      check_timeouts();
    // Closed connections are destroyed only here, when no pending event can refer to them.
    for (LaneConnection* lane : closed_) lanes_.erase(lane);
    closed_.clear();
  }
}

// Asks for a signal when any running job ends, and returns the timeout for epoll in milliseconds.
int IoThread::time_to_sleep() {
  for (LaneConnection* lane : running_) {
    if (!engine_.executor().watch(*lane->exchange->job(), event_fd_)) return 0;
  }
  return waiting_on_client_.empty() ? -1 : kTimeoutCheckInterval.count();
}

bool IoThread::poll_once(int milliseconds) {
  const auto events = poller_.wait(milliseconds);
  for (const epoll_event& event : events) {
    auto* lane = static_cast<LaneConnection*>(event.data.ptr);
    if (!lane) {
      handle_notifications();
    } else if (lane->socket) {
      run_guarded(*lane, [&] { event.events == EPOLLOUT ? send(*lane) : receive(*lane); });
    }
  }
  if (!batch_.empty()) {
    engine_.executor().submit(batch_, kDriveTime);
  } else if (!running_.empty()) {
    engine_.executor().step();
  }
  batch_.clear();
  return reply_to_finished() || !events.empty();
}

// Handles what other threads have left: new connections, validated requests and a request to drain.
void IoThread::handle_notifications() {
  eventfd_t signals;
  eventfd_read(event_fd_, &signals);
  std::unique_lock lock(mutex_);
  auto adopted = std::exchange(adopted_, {});
  const auto validated = std::exchange(validated_, {});
  lock.unlock();
  for (auto& lane : adopted) open(std::move(lane));
  for (LaneConnection* lane : validated) {
    lane->state = State::kIdle;
    lane->socket ? run_guarded(*lane, [&] { submit(*lane); }) : close(*lane);
  }
  if (!draining_) return;
  for (auto& [lane, _] : lanes_) {
    if (lane->socket && !lane->exchange && !lane->config.for_workers) close(*lane);
  }
}

void IoThread::open(std::unique_ptr<LaneConnection> owned) {
  LaneConnection& lane = *owned;
  lanes_[&lane] = std::move(owned);
  run_guarded(lane, [&] {
    poller_.add(lane.socket.get(), &lane);
    set_state(lane, State::kReceiving);
    lane.greet();
  });
}

void IoThread::set_state(LaneConnection& lane, State state) {
  if (lane.state == state) return;
  // Timeouts do not apply to a worker once it has authenticated.
  const bool trusted = lane.config.for_workers && lane.reader.authenticated();
  if (state == State::kReceiving && !trusted) {
    waiting_on_client_.insert(&lane);
  } else if (lane.state == State::kReceiving || lane.state == State::kSending) {
    waiting_on_client_.erase(&lane);
  }
  lane.state = state;
  lane.state_since = lane.last_activity = Clock::now();
}

void IoThread::receive(LaneConnection& lane) {
  const bool was_unauthenticated = !lane.reader.authenticated();
  const size_t held = lane.reader.held_bytes();
  if (lane.exchange) {
    // The usual cause is that the client has given up and closed the lane, which makes `receive`
    // throw.
    lane.receive();
    throw Malformed("it sent more before it had read its reply");
  }
  std::optional<Frame> frame = lane.receive();
  if (was_unauthenticated && lane.reader.authenticated()) set_state(lane, State::kIdle);
  if (frame) {
    lane.exchange = std::make_unique<Exchange>(engine_, std::move(*frame));
    lingers_ = !lane.config.for_workers && lane.exchange->arrived() - last_reply_ < kLinger;
    start_request(lane);
  } else if (!lane.reader.between_frames()) {
    set_state(lane, State::kReceiving);
    if (lane.reader.held_bytes() > held) limit_partial_requests();
  } else if (lane.reader.authenticated()) {
    set_state(lane, State::kIdle);
  }
}

void IoThread::start_request(LaneConnection& lane) {
  Exchange& exchange = *lane.exchange;
  const bool validates_here = !exchange.slow_to_validate();
  if (validates_here) exchange.validate();
  if (validates_here && !exchange.slow_to_reserve()) {
    exchange.reserve();
    return submit(lane);
  }
  validation_thread_->run([this, &lane, &exchange, validates_here] {
    if (!validates_here) exchange.validate();
    exchange.reserve();
    std::lock_guard lock(mutex_);
    validated_.push_back(&lane);
    eventfd_write(event_fd_, 1);
  });
  set_state(lane, State::kValidating);
}

void IoThread::submit(LaneConnection& lane) {
  if (!lane.exchange->job()) return reply(lane);
  set_state(lane, State::kRunning);
  running_.push_back(&lane);
  batch_.push_back(lane.exchange->job());
}

bool IoThread::reply_to_finished() {
  std::vector<LaneConnection*> finished;
  std::erase_if(running_, [&](LaneConnection* lane) {
    if (!lane->exchange->job()->done) return false;
    finished.push_back(lane);
    return true;
  });
  for (LaneConnection* lane : finished) {
    lane->state = State::kIdle;
    lane->socket ? run_guarded(*lane, [&] { reply(*lane); }) : close(*lane);
  }
  // These jobs were validated again because their tables were replaced. They are submitted at once,
  // because the thread may wait for any job in `running_`.
  if (!batch_.empty()) engine_.executor().submit(batch_, {});
  batch_.clear();
  return !finished.empty();
}

void IoThread::reply(LaneConnection& lane) {
  Exchange& exchange = *lane.exchange;
  if (!exchange.build_reply()) return start_request(lane);
  set_state(lane, State::kSending);
  count(lane, [&](LaneCounters& counters) {
    if (exchange.header().status == ReplyStatus::kTooLarge) {
      // The request's duration is recorded when the client sends it again over gRPC.
      ++counters.too_large;
      return;
    }
    counters.durations[exchange.header().op].observe(
        to_seconds(lane.state_since - exchange.arrived()));
    if (exchange.error()) ++counters.errors[exchange.error()];
  });
  send(lane);
}

void IoThread::send(LaneConnection& lane) {
  const bool more = !lane.send();
  if (more != lane.awaits_writable) poller_.watch_writable(lane.socket.get(), &lane, more);
  lane.awaits_writable = more;
  last_reply_ = Clock::now();
  if (more) {
    if (!lane.config.for_workers) waiting_on_client_.insert(&lane);
    return;
  }
  if (lane.exchange->job()) {
    count(lane, [&](LaneCounters& counters) {
      counters.sends.observe(to_seconds(last_reply_ - lane.state_since));
    });
  }
  lane.queue_slot = lane.exchange->take_queue_slot();
  lane.exchange.reset();
  set_state(lane, State::kIdle);
  if (draining_ && !lane.config.for_workers) close(lane);
}

// Bounds the memory held by partly received requests, by disconnecting the oldest. A well-behaved
// client completes its request almost at once.
void IoThread::limit_partial_requests() {
  while (true) {
    size_t held = 0;
    LaneConnection* oldest = nullptr;
    for (LaneConnection* lane : waiting_on_client_) {
      if (!lane->reader.held_bytes()) continue;
      held += lane->reader.held_bytes();
      if (!oldest || lane->state_since < oldest->state_since) oldest = lane;
    }
    if (held <= kMaxPartialRequestBytes) return;
    disconnect(*oldest, "stalled", "it sent part of a request, and others need the room");
  }
}

void IoThread::check_timeouts() {
  const auto now = timeouts_checked_ = Clock::now();
  const AdmissionControl::Load load = engine_.admission().load(),
                               limit = engine_.admission().limit();
  const bool queue_half_full = 2 * load.jobs > limit.jobs || 2 * load.bytes > limit.bytes;
  for (LaneConnection* lane : std::vector(waiting_on_client_.begin(), waiting_on_client_.end())) {
    const bool sending = lane->state == State::kSending;
    if (!lane->reader.authenticated()) {
      if (now - lane->state_since > kKeyTimeout) close(*lane);
    } else if (now - lane->state_since > send_time_) {
      disconnect(*lane, "slow",
                 concat(sending ? "a reply was unread" : "a request was unfinished",
                        " after --send-seconds ", to_seconds(send_time_)));
    } else if (sending && queue_half_full && now - lane->last_activity > kStallTimeout) {
      disconnect(*lane, "stalled", "it stopped reading, and others need the room");
    }
  }
}

void IoThread::disconnect(LaneConnection& lane, const char* reason, const std::string& why) {
  count(lane, [&](LaneCounters& counters) {
    LaneCounters::Disconnects& disconnects = counters.disconnects[reason];
    disconnects = {disconnects.count + 1, concat(lane.peer(), ": ", why)};
  });
  close(lane);
}

// Closes the socket. If the exchange is still in use, the connection is destroyed only after a
// second call, which comes when the job or the validation ends.
void IoThread::close(LaneConnection& lane) {
  const bool in_use = lane.state == State::kValidating || lane.state == State::kRunning;
  if (lane.socket) {
    poller_.remove(lane.socket.get());
    lane.socket = {};
    waiting_on_client_.erase(&lane);
    client_lanes_ -= !lane.config.for_workers;
    if (in_use) count(lane, [](LaneCounters& counters) { ++counters.errors["Cancelled"]; });
  }
  if (lane.state == State::kRunning) engine_.executor().withdraw(*lane.exchange->job());
  if (!in_use) closed_.push_back(&lane);
}

}  // namespace hotrows::lanes
