// This file implements the event loop that serves lanes. A LaneServer runs one or more such
// threads.
#pragma once

#include <sys/epoll.h>

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/stats.h"
#include "lanes/connection.h"

namespace hotrows::lanes {

// A `Poller` waits for events on many sockets, using epoll.
class Poller {
 public:
  // Watches `fd` for input. Its events carry `tag`.
  void add(int fd, void* tag) { control(EPOLL_CTL_ADD, fd, EPOLLIN, tag); }
  void watch_writable(int fd, void* tag, bool writable) {
    control(EPOLL_CTL_MOD, fd, writable ? EPOLLIN | EPOLLOUT : EPOLLIN, tag);
  }
  // Closing a socket does not remove it from epoll while the process has a duplicate descriptor,
  // and the slow-client monitor makes such duplicates.
  void remove(int fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  // Waits for events. A timeout of -1 waits indefinitely.
  std::span<const epoll_event> wait(int milliseconds) {
    const int count = epoll_wait(epoll_.get(), events_.data(), events_.size(), milliseconds);
    return {events_.data(), static_cast<size_t>(std::max(count, 0))};
  }

 private:
  void control(int change, int fd, uint32_t events, void* tag) {
    epoll_event event{events, {.ptr = tag}};
    if (epoll_ctl(epoll_.get(), change, fd, &event)) {
      throw std::system_error(errno, std::generic_category(), "epoll_ctl");
    }
  }

  const FileDescriptor epoll_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
  std::array<epoll_event, 64> events_;
};

// `LaneCounters` holds one I/O thread's metrics for clients' lanes. Workers count their own
// requests.
struct LaneCounters {
  // `Disconnects` counts the clients that the server disconnected for one reason.
  struct Disconnects {
    uint64_t count = 0;
    std::string last;  // The last such client's address and the cause, for log messages.
  };

  std::vector<Histogram> durations{kOpLabels.size(), Histogram(kSecondsBounds)};
  Histogram sends{kSecondsBounds};
  // Errors are counted by name. "Cancelled" counts clients that left before their request ended.
  std::map<std::string, uint64_t> errors;
  std::map<std::string, Disconnects> disconnects;  // The key is the reason.
  uint64_t too_large = 0;
};

// An `IoThread` serves a set of lanes, and never blocks on a single socket or job. It submits the
// requests that arrive together as one batch, and drives the Executor for them itself, because
// waking another thread takes longer than a small read.
class IoThread {
 public:
  IoThread(Engine& engine, Clock::duration send_time);
  // Closes all connections, withdraws their jobs, and waits for the jobs that have already started.
  ~IoThread();

  // Takes over an accepted socket. Any thread may call this method and the next three.
  void adopt(FileDescriptor socket, const ListenerConfig& config);
  // Closes each client's lane as soon as it has no request in progress.
  void drain();
  size_t client_lanes() const { return client_lanes_; }
  LaneCounters counters() const;

 private:
  using State = LaneConnection::State;

  void run();
  bool poll_once(int milliseconds);
  int time_to_sleep();
  void handle_notifications();
  void open(std::unique_ptr<LaneConnection> lane);
  template <class Work>
  void run_guarded(LaneConnection& lane, Work work);
  void receive(LaneConnection& lane);
  void start_request(LaneConnection& lane);
  void submit(LaneConnection& lane);
  bool reply_to_finished();
  void reply(LaneConnection& lane);
  void send(LaneConnection& lane);
  void set_state(LaneConnection& lane, State state);

  void limit_partial_requests();
  void check_timeouts();
  void disconnect(LaneConnection& lane, const char* reason, const std::string& why);
  void close(LaneConnection& lane);
  template <class Change>
  void count(const LaneConnection& lane, Change change);

  Engine& engine_;
  const Clock::duration send_time_;
  // Finished jobs and other threads signal this eventfd to wake the thread.
  const int event_fd_ = engine_.executor().make_event_fd();

  // Only the I/O thread uses this group of fields.
  Poller poller_;
  std::unordered_map<LaneConnection*, std::unique_ptr<LaneConnection>> lanes_;
  std::vector<LaneConnection*> running_, closed_;
  // These lanes are subject to timeouts, because their peer has yet to send or read the rest of a
  // frame.
  std::unordered_set<LaneConnection*> waiting_on_client_;
  std::vector<Job*> batch_;
  bool lingers_ = false;
  Clock::time_point timeouts_checked_, last_reply_;

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<LaneConnection>> adopted_;
  std::vector<LaneConnection*> validated_;
  LaneCounters counters_;
  std::atomic<size_t> client_lanes_{0};
  std::atomic<bool> draining_{false}, stopping_{false};

  std::optional<BackgroundThread> validation_thread_{std::in_place, "hotrows-check"};
  std::thread thread_;
};

}  // namespace hotrows::lanes
