#include "lanes/io_thread.h"

#include <sys/eventfd.h>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

using namespace std::chrono_literals;

// How long it drives the Executor before it looks at its sockets again.
constexpr auto kPatience = 60us;
// It spins this long for a job, and for a next request if the last came as soon as that.
constexpr auto kJobSpin = 300us, kLinger = 200us;
constexpr auto kSweep = 250ms;
constexpr auto kKeyTime = 10s;
// A client that has read nothing for this long makes way, if the queue is half full.
constexpr auto kStalled = 1500ms;
constexpr size_t kArrivingBytes = 16 * kLargestRequest;

double in_seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

IoThread::IoThread(Engine& engine, Clock::duration send_time)
    : engine_(engine), send_time_(send_time) {
  poller_.add(bell_, nullptr);
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "hotrows-lanes");
}

IoThread::~IoThread() {
  stopping_ = true;
  eventfd_write(bell_, 1);
  thread_.join();
  checker_.reset();
  for (Connection* lane : running_) engine_.executor().withdraw(*lane->exchange->job());
  for (Connection* lane : running_) engine_.executor().wait(*lane->exchange->job());
}

void IoThread::adopt(Descriptor socket, const Door& door) {
  std::lock_guard lock(mutex_);
  adopted_.push_back(std::make_unique<Connection>(std::move(socket), door, engine_.staging()));
  client_lanes_ += !door.for_workers;
  eventfd_write(bell_, 1);
}

void IoThread::drain() {
  std::lock_guard lock(mutex_);
  drain_asked_ = true;
  eventfd_write(bell_, 1);
}

Counts IoThread::counts() const {
  std::lock_guard lock(mutex_);
  return counts_;
}

template <class Change>
void IoThread::count(const Connection& lane, Change change) {
  if (lane.door.for_workers) return;
  std::lock_guard lock(mutex_);
  change(counts_);
}

// Whatever goes wrong with a connection ends that one alone.
template <class Work>
void IoThread::tend(Connection& lane, Work work) try {
  work();
} catch (const HungUp&) {
  close(lane);
} catch (const WrongKey& error) {
  count(lane, [](Counts& counts) { ++counts.errors["Denied"]; });
  cut(lane, "malformed", error.what());
} catch (const Malformed& error) {
  cut(lane, "malformed", error.what());
} catch (const std::exception&) {  // No memory, or no device. Its client will hear why over gRPC.
  close(lane);
}

void IoThread::run() {
  for (auto moved = Clock::now(); !stopping_;) {
    const auto now = Clock::now();
    const bool spins =
        running_.empty() ? lingers_ && now - answered_ < kLinger : now - moved < kJobSpin;
    if (turn(spins ? 0 : time_to_sleep())) {
      moved = Clock::now();
    } else if (spins) {
      std::this_thread::yield();  // On few cores, what it waits for may need this one.
    }
    if (!awaited_.empty() && now - swept_ > kSweep) sweep();
    // Only now, when no event can name them any more.
    for (Connection* lane : closed_) lanes_.erase(lane);
    closed_.clear();
  }
}

int IoThread::time_to_sleep() {
  for (Connection* lane : running_) {
    if (!engine_.executor().watch(*lane->exchange->job(), bell_)) return 0;
  }
  return awaited_.empty() ? -1 : kSweep.count();
}

bool IoThread::turn(int milliseconds) {
  const auto events = poller_.wait(milliseconds);
  for (const epoll_event& event : events) {
    auto* lane = static_cast<Connection*>(event.data.ptr);
    if (!lane) {
      read_mail();
    } else if (lane->socket) {
      tend(*lane, [&] { event.events == EPOLLOUT ? send(*lane) : receive(*lane); });
    }
  }
  if (!batch_.empty()) {
    engine_.executor().submit(batch_, kPatience);
  } else if (!running_.empty()) {
    engine_.executor().step();
  }
  batch_.clear();
  return land() || !events.empty();
}

void IoThread::read_mail() {
  eventfd_t rung;
  eventfd_read(bell_, &rung);
  std::unique_lock lock(mutex_);
  auto adopted = std::exchange(adopted_, {});
  const auto checked = std::exchange(checked_, {});
  draining_ = drain_asked_;
  lock.unlock();
  for (auto& lane : adopted) open(std::move(lane));
  for (Connection* lane : checked) {
    lane->state = State::kIdle;
    lane->socket ? tend(*lane, [&] { submit(*lane); }) : close(*lane);
  }
  if (!draining_) return;
  for (auto& [lane, _] : lanes_) {
    if (lane->socket && !lane->exchange && !lane->door.for_workers) close(*lane);
  }
}

void IoThread::open(std::unique_ptr<Connection> owned) {
  Connection& lane = *owned;
  lanes_[&lane] = std::move(owned);
  tend(lane, [&] {
    poller_.add(lane.socket.get(), &lane);
    enter(lane, State::kReceiving);
    lane.greet();
  });
}

void IoThread::enter(Connection& lane, State state) {
  if (lane.state == state) return;
  // A worker is waited for as long as it takes, once it has shown itself to be one.
  const bool trusted = lane.door.for_workers && lane.reader.unlocked();
  if (state == State::kReceiving && !trusted) {
    awaited_.insert(&lane);
  } else if (lane.state == State::kReceiving || lane.state == State::kSending) {
    awaited_.erase(&lane);
  }
  lane.state = state;
  lane.since = lane.moved = Clock::now();
}

void IoThread::receive(Connection& lane) {
  const bool was_locked = !lane.reader.unlocked();
  const size_t held = lane.reader.held_bytes();
  if (lane.exchange) {  // Then the usual cause is that its client has given up.
    lane.receive();
    throw Malformed("it sent more before it had read its reply");
  }
  std::optional<Frame> frame = lane.receive();
  if (was_locked && lane.reader.unlocked()) enter(lane, State::kIdle);
  if (frame) {
    lane.exchange = std::make_unique<Exchange>(engine_, std::move(*frame));
    lingers_ = !lane.door.for_workers && lane.exchange->arrived() - answered_ < kLinger;
    begin(lane);
  } else if (!lane.reader.between_frames()) {
    enter(lane, State::kReceiving);
    if (lane.reader.held_bytes() > held) bound_requests();
  } else if (lane.reader.unlocked()) {
    enter(lane, State::kIdle);
  }
}

void IoThread::begin(Connection& lane) {
  Exchange& exchange = *lane.exchange;
  const bool checks_here = !exchange.slow_to_check();
  if (checks_here) exchange.check();
  if (checks_here && !exchange.slow_to_reserve()) {
    exchange.reserve();
    return submit(lane);
  }
  checker_->run([this, &lane, &exchange, checks_here] {
    if (!checks_here) exchange.check();
    exchange.reserve();
    std::lock_guard lock(mutex_);
    checked_.push_back(&lane);
    eventfd_write(bell_, 1);
  });
  enter(lane, State::kChecking);
}

void IoThread::submit(Connection& lane) {
  if (!lane.exchange->job()) return answer(lane);
  enter(lane, State::kRunning);
  running_.push_back(&lane);
  batch_.push_back(lane.exchange->job());
}

bool IoThread::land() {
  std::vector<Connection*> landed;
  std::erase_if(running_, [&](Connection* lane) {
    if (!lane->exchange->job()->done) return false;
    landed.push_back(lane);
    return true;
  });
  for (Connection* lane : landed) {
    lane->state = State::kIdle;
    lane->socket ? tend(*lane, [&] { answer(*lane); }) : close(*lane);
  }
  // Those whose tables were switched. All that is running must have been submitted.
  if (!batch_.empty()) engine_.executor().submit(batch_, {});
  batch_.clear();
  return !landed.empty();
}

void IoThread::answer(Connection& lane) {
  Exchange& exchange = *lane.exchange;
  if (!exchange.answer()) return begin(lane);
  enter(lane, State::kSending);
  count(lane, [&](Counts& counts) {
    if (exchange.head().answer == Answer::kTooLarge) {
      ++counts.too_large;  // It is timed when it comes again.
      return;
    }
    counts.durations[exchange.head().op].observe(in_seconds(lane.since - exchange.arrived()));
    if (exchange.error()) ++counts.errors[exchange.error()];
  });
  send(lane);
}

void IoThread::send(Connection& lane) {
  const bool more = !lane.send();
  if (more != lane.awaits_room) poller_.await_room(lane.socket.get(), &lane, more);
  lane.awaits_room = more;
  answered_ = Clock::now();
  if (more) {
    if (!lane.door.for_workers) awaited_.insert(&lane);
    return;
  }
  if (lane.exchange->job()) {
    count(lane, [&](Counts& counts) { counts.sends.observe(in_seconds(answered_ - lane.since)); });
  }
  lane.place = lane.exchange->keep_place();
  lane.exchange.reset();
  enter(lane, State::kIdle);
  if (draining_ && !lane.door.for_workers) close(lane);
}

// The oldest makes way, since an honest request is whole within moments.
void IoThread::bound_requests() {
  while (true) {
    size_t held = 0;
    Connection* oldest = nullptr;
    for (Connection* lane : awaited_) {
      if (!lane->reader.held_bytes()) continue;
      held += lane->reader.held_bytes();
      if (!oldest || lane->since < oldest->since) oldest = lane;
    }
    if (held <= kArrivingBytes) return;
    cut(*oldest, "stalled", "it sent part of a request, and others need the room");
  }
}

void IoThread::sweep() {
  const auto now = swept_ = Clock::now();
  const Admission::Load load = engine_.admission().load(), limit = engine_.admission().limit();
  const bool crowded = 2 * load.jobs > limit.jobs || 2 * load.bytes > limit.bytes;
  for (Connection* lane : std::vector(awaited_.begin(), awaited_.end())) {
    const bool sending = lane->state == State::kSending;
    if (!lane->reader.unlocked()) {
      if (now - lane->since > kKeyTime) close(*lane);
    } else if (now - lane->since > send_time_) {
      cut(*lane, "slow",
          text(sending ? "a reply was unread" : "a request was unfinished",
               " after --send-seconds ", in_seconds(send_time_)));
    } else if (sending && crowded && now - lane->moved > kStalled) {
      cut(*lane, "stalled", "it stopped reading, and others need the room");
    }
  }
}

void IoThread::cut(Connection& lane, const char* reason, const std::string& why) {
  count(lane, [&](Counts& counts) {
    Counts::Cuts& cuts = counts.cuts[reason];
    cuts = {cuts.count + 1, text(lane.peer(), ": ", why)};
  });
  close(lane);
}

// If its exchange is in use, this is called again once it no longer is.
void IoThread::close(Connection& lane) {
  const bool in_use = lane.state == State::kChecking || lane.state == State::kRunning;
  if (lane.socket) {
    poller_.remove(lane.socket.get());
    lane.socket = {};
    awaited_.erase(&lane);
    client_lanes_ -= !lane.door.for_workers;
    if (in_use) count(lane, [](Counts& counts) { ++counts.errors["Cancelled"]; });
  }
  if (lane.state == State::kRunning) engine_.executor().withdraw(*lane.exchange->job());
  if (!in_use) closed_.push_back(&lane);
}

}  // namespace hotrows::lanes
