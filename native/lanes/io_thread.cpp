#include "lanes/io_thread.h"

#include <sys/eventfd.h>

namespace hotrows::lanes {
namespace {

using namespace std::chrono_literals;

// The thread drives the Executor for at most this long before it polls its sockets again.
constexpr auto kDriveTime = 60us;
// Before it sleeps, the thread spins for this long while requests are running.
constexpr auto kRunningSpin = 2ms;
// It spins for this long when part of a message has moved, because the rest is about to follow.
constexpr auto kTransferSpin = 100us;
constexpr size_t kHugeMessage = size_t{16} << 20;
constexpr auto kTimeoutCheckInterval = 250ms;
// A client that makes no progress for this long is disconnected if the queue is over half full.
constexpr auto kStallTimeout = 1500ms;
// A client starts all parts of a request at once. If one has not begun after this long, its lane is
// probably broken, and the client is told to send the request again.
constexpr Clock::duration kMissingPartTimeout = 3s;

}  // namespace

IoThread::IoThread(Engine& engine, Transfers& transfers, Clock::duration send_time)
    : engine_(engine), transfers_(transfers), send_time_(send_time) {
  poller_.add(event_fd_, nullptr);
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "hotrows-lanes");
}

IoThread::~IoThread() {
  stopping_ = true;
  eventfd_write(event_fd_, 1);
  thread_.join();
  helper_.reset();
  huge_helper_.reset();
  for (LaneConnection* lane : running_) lane->transfer->exchange().withdraw();
  for (LaneConnection* lane : running_) lane->transfer->exchange().wait();
}

void IoThread::adopt(Socket socket, Rights rights) {
  std::lock_guard lock(mutex_);
  adopted_.push_back(std::make_unique<LaneConnection>(std::move(socket), rights));
  client_lanes_ += !rights.is_worker;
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
  if (lane.rights.is_worker) return;
  std::lock_guard lock(mutex_);
  change(counters_);
}

void IoThread::count_duration(const LaneConnection& lane) {
  const double seconds = to_seconds(Clock::now() - lane.transfer->completed());
  count(lane, [&](LaneCounters& counters) {
    counters.durations[lane.transfer->exchange().label()].observe(seconds);
  });
}

// Runs `work` for one connection. Any error closes that connection and affects no other.
template <class Work>
void IoThread::run_guarded(LaneConnection& lane, Work work) try {
  work();
} catch (const Malformed& error) {
  disconnect(lane, "malformed", error.what());
} catch (const std::exception&) {
  // The peer has left, or memory ran out. The client falls back to gRPC, which reports the cause.
  close(lane);
}

// Runs a slow step, which must not throw. `handle_notifications` then takes the lane's next step.
template <class Work>
void IoThread::run_on_helper(LaneConnection& lane, State state, Work work) {
  (lane.header.size > kHugeMessage ? huge_helper_ : helper_)->run([this, &lane, work] {
    work();
    std::lock_guard lock(mutex_);
    back_from_helper_.push_back(&lane);
    eventfd_write(event_fd_, 1);
  });
  set_state(lane, state);
  spin_until_ = lane.state_since + kRunningSpin;
}

void IoThread::run() {
  block_sigpipe();
  for (auto moved = Clock::now(); !stopping_;) {
    const auto now = Clock::now();
    const bool spins = now < spin_until_ || (!running_.empty() && now - moved < kRunningSpin);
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

// Asks for a signal when any running request ends, and returns epoll's timeout in milliseconds.
int IoThread::time_to_sleep() {
  for (LaneConnection* lane : running_) {
    if (!lane->transfer->exchange().watch(event_fd_)) return 0;
  }
  return waiting_on_client_.empty() ? -1 : kTimeoutCheckInterval.count();
}

bool IoThread::poll_once(int milliseconds) {
  const auto events = poller_.wait(milliseconds);
  bool notified = false;
  for (const epoll_event& event : events) {
    auto* lane = static_cast<LaneConnection*>(event.data.ptr);
    notified |= !lane;
    if (lane && lane->socket)
      run_guarded(*lane, [&] { event.events == EPOLLOUT ? send(*lane) : receive(*lane); });
  }
  if (notified) handle_notifications();
  const auto in_executor = [](LaneConnection* lane) {
    return lane->transfer->exchange().runs_in_executor();
  };
  if (!batch_.empty()) {
    Exchange::submit(batch_, kDriveTime);
  } else if (std::ranges::any_of(running_, in_executor)) {
    engine_.executor().step();
  }
  batch_.clear();
  return reply_to_finished() || !events.empty();
}

// Handles what other threads have left: new connections, lanes whose slow step is over, transfers
// that have changed their state, and a request to drain.
void IoThread::handle_notifications() {
  eventfd_t signals;
  eventfd_read(event_fd_, &signals);
  std::unique_lock lock(mutex_);
  auto adopted = std::exchange(adopted_, {});
  const auto back_from_helper = std::exchange(back_from_helper_, {});
  lock.unlock();
  for (auto& lane : adopted) open(std::move(lane));
  for (LaneConnection* lane : back_from_helper) {
    const bool allocated = std::exchange(lane->state, State::kIdle) == State::kAllocating;
    lane->socket ? run_guarded(*lane, [&] { allocated ? receive_body(*lane) : submit(*lane); })
                 : close(*lane);
  }
  for (LaneConnection* lane : std::vector(waiting_on_client_.begin(), waiting_on_client_.end())) {
    if (lane->state == State::kWaiting) run_guarded(*lane, [&] { follow_transfer(*lane); });
  }
  if (!draining_) return;
  for (auto& [lane, _] : lanes_) {
    if (lane->socket && !lane->rights.is_worker && (!lane->transfer || lane->transfer->abandon()))
      dismiss(*lane);
  }
}

void IoThread::set_state(LaneConnection& lane, State state) {
  if (lane.state == state) return;
  if ((state == State::kReceiving || state == State::kWaiting) && !lane.rights.is_worker) {
    waiting_on_client_.insert(&lane);
  } else if (!waiting_on_client_.empty()) {
    waiting_on_client_.erase(&lane);
  }
  lane.state = state;
  lane.state_since = lane.last_activity = Clock::now();
}

void IoThread::watch(LaneConnection& lane, uint32_t events) {
  if (std::exchange(lane.watched_events, events) != events)
    poller_.watch(lane.socket.fd(), &lane, events);
}

void IoThread::open(std::unique_ptr<LaneConnection> owned) {
  LaneConnection& lane = *owned;
  lanes_[&lane] = std::move(owned);
  run_guarded(lane, [&] {
    poller_.add(lane.socket.fd(), &lane);
    lane.watched_events = EPOLLIN;
    if (lane.socket.has_unread_bytes()) receive(lane);
  });
}

void IoThread::receive(LaneConnection& lane) {
  if (lane.state == State::kAllocating) throw PeerClosed();  // It is not watched for input.
  if (lane.transfer)
    return lane.state == State::kReceiving ? receive_body(lane) : lane.reject_input();
  if (!lane.receive_header())
    return set_state(lane, lane.has_partial_header() ? State::kReceiving : State::kIdle);
  if (lane.rights.is_worker && lane.header.method == kRelease) return set_state(lane, State::kIdle);
  lingers_ = !lane.rights.is_worker && Clock::now() - last_reply_ < kLinger;
  lane.transfer = transfers_.join(lane.header, lane.rights, event_fd_);
  if (lane.transfer->slow_to_allocate()) {
    watch(lane, 0);
    return run_on_helper(lane, State::kAllocating, [&] { lane.transfer->allocate(); });
  }
  lane.transfer->allocate();
  receive_body(lane);
}

void IoThread::receive_body(LaneConnection& lane) {
  watch(lane, EPOLLIN);
  if (!lane.receive_body()) {
    set_state(lane, State::kReceiving);
    spin_until_ = std::max(spin_until_, lane.last_activity + kTransferSpin);
  } else if ((lane.runs_exchange = lane.transfer->complete_part())) {
    start_request(lane);
  } else {
    set_state(lane, State::kWaiting);
    follow_transfer(lane);
  }
}

// Takes the next step for a lane that waits while another lane runs its request, if there is one.
void IoThread::follow_transfer(LaneConnection& lane) {
  const Transfer::State state = lane.transfer->state();
  if (state == Transfer::State::kReplying) start_sending(lane);
  if (state == Transfer::State::kAbandoned) dismiss(lane);
  if (state == Transfer::State::kUnanswered) close(lane);
}

void IoThread::start_request(LaneConnection& lane) {
  Exchange& exchange = lane.transfer->exchange();
  const bool validates_here = !exchange.slow_to_validate();
  if (validates_here) exchange.validate();
  if (validates_here && !exchange.slow_to_reserve()) {
    exchange.reserve();
    return submit(lane);
  }
  run_on_helper(lane, State::kValidating, [&exchange, validates_here] {
    if (!validates_here) exchange.validate();
    exchange.reserve();
  });
}

void IoThread::submit(LaneConnection& lane) {
  set_state(lane, State::kRunning);
  running_.push_back(&lane);
  batch_.push_back(&lane.transfer->exchange());
}

bool IoThread::reply_to_finished() {
  std::vector<LaneConnection*> finished;
  std::erase_if(running_, [&](LaneConnection* lane) {
    if (!lane->transfer->exchange().done()) return false;
    finished.push_back(lane);
    return true;
  });
  for (LaneConnection* lane : finished) {
    lane->state = State::kIdle;
    lane->socket ? run_guarded(*lane, [&] { reply(*lane); }) : close(*lane);
  }
  // These requests were validated again because their tables were replaced. They are submitted at
  // once, because the thread may wait for any request in `running_`.
  Exchange::submit(batch_, {});
  batch_.clear();
  return !finished.empty();
}

void IoThread::reply(LaneConnection& lane) {
  Transfer& transfer = *lane.transfer;
  Exchange& exchange = transfer.exchange();
  if (!exchange.collect()) return start_request(lane);
  release(transfer.take_body(), lane.header.size);
  count_duration(lane);
  if (const auto& failure = exchange.failure()) {
    count(lane, [&](LaneCounters& counters) {
      counters.errors[failure->name].add(lane.socket.peer(), failure->encoded);
    });
  }
  transfer.publish_reply();
  start_sending(lane);
}

void IoThread::start_sending(LaneConnection& lane) {
  set_state(lane, State::kSending);
  lane.start_reply();
  send(lane);
}

void IoThread::send(LaneConnection& lane) {
  const bool more = !lane.send();
  watch(lane, more ? EPOLLIN | EPOLLOUT : EPOLLIN);
  last_reply_ = lane.last_activity;
  spin_until_ = last_reply_ + (more ? kTransferSpin : lingers_ ? kLinger : 0us);
  if (more) {
    if (!lane.rights.is_worker) waiting_on_client_.insert(&lane);
    return;
  }
  lane.transfer->part_sent(last_reply_);
  Exchange& exchange = lane.transfer->exchange();
  if (lane.runs_exchange && !exchange.failure()) {
    count(lane, [&](LaneCounters& counters) {
      counters.sends[exchange.writes()].observe(to_seconds(last_reply_ - lane.state_since));
    });
  }
  if (lane.rights.is_worker) lane.queue_slot = exchange.take_queue_slot();
  release_transfer(lane);
  set_state(lane, State::kIdle);
  if (draining_ && !lane.rights.is_worker) dismiss(lane);
}

void IoThread::release_transfer(LaneConnection& lane) {
  lane.runs_exchange = false;
  if (!lane.transfer) return;
  const size_t bytes = lane.transfer->largest_message();
  release(std::move(lane.transfer), bytes);
}

// Drops a reference to memory. Freeing a large pinned block is slow, so a helper does that.
void IoThread::release(std::shared_ptr<void> memory, size_t bytes) {
  if (bytes > kHugeMessage)
    huge_helper_->run([held = std::move(memory)]() mutable { held.reset(); });
}

void IoThread::check_timeouts() {
  const auto now = timeouts_checked_ = Clock::now();
  const AdmissionControl::Load load = engine_.admission().load(),
                               limit = engine_.admission().limit();
  const bool queue_half_full = 2 * load.jobs > limit.jobs || 2 * load.bytes > limit.bytes;
  for (LaneConnection* lane : std::vector(waiting_on_client_.begin(), waiting_on_client_.end())) {
    if (lane->state == State::kWaiting) {
      // Once a request has all its lanes, those that are still receiving have their own timeouts.
      const bool overdue = now - lane->state_since > std::min(kMissingPartTimeout, send_time_);
      if (overdue && lane->transfer->lacks_lanes() && lane->transfer->abandon()) dismiss(*lane);
      continue;
    }
    const bool sending = lane->state == State::kSending;
    const Clock::duration idle = lane->time_without_progress(now);
    // A message on a slow link may take any time for as long as no other client needs the room.
    if ((queue_half_full ? now - lane->state_since : idle) > send_time_) {
      disconnect(*lane, "slow",
                 concat(sending ? "a reply was unread" : "a request was unfinished",
                        " after --send-seconds ", to_seconds(send_time_), ", and ",
                        queue_half_full ? "others need the room" : "it had stopped moving"));
    } else if (queue_half_full && idle > kStallTimeout) {
      disconnect(
          *lane, "stalled",
          concat("it stopped ", sending ? "reading" : "sending", ", and others need the room"));
    }
  }
}

void IoThread::disconnect(LaneConnection& lane, const char* reason, const std::string& why) {
  count(lane,
        [&](LaneCounters& counters) { counters.disconnects[reason].add(lane.socket.peer(), why); });
  close(lane);
}

// Closes a lane that has no request, or whose request will never run.
void IoThread::dismiss(LaneConnection& lane) {
  lane.send_not_run();
  close(lane);
}

// Closes the socket. If the transfer is still in use, the connection is destroyed only after a
// second call, which comes when the request or the helper's step ends.
void IoThread::close(LaneConnection& lane) {
  const bool running = lane.state == State::kValidating || lane.state == State::kRunning;
  if (lane.socket) {
    poller_.remove(lane.socket.fd());
    lane.socket = {};
    waiting_on_client_.erase(&lane);
    client_lanes_ -= !lane.rights.is_worker;
    if (running) count(lane, [](LaneCounters& counters) { ++counters.errors["Cancelled"].count; });
  }
  if (lane.transfer) lane.transfer->abandon();
  if (lane.state == State::kRunning) lane.transfer->exchange().withdraw();
  if (running || lane.state == State::kAllocating) return;
  if (lane.runs_exchange && lane.transfer->leave_unanswered()) count_duration(lane);
  release_transfer(lane);
  closed_.push_back(&lane);
}

}  // namespace hotrows::lanes
