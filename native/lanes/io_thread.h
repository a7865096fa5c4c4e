// A thread that serves its share of the lanes.
#pragma once

#include <sys/epoll.h>

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/stats.h"
#include "lanes/connection.h"

namespace hotrows::lanes {

class Poller {
 public:
  // Its events come with `tag`.
  void add(int fd, void* tag) { control(EPOLL_CTL_ADD, fd, EPOLLIN, tag); }
  void watch_writable(int fd, void* tag, bool writable) {
    control(EPOLL_CTL_MOD, fd, writable ? EPOLLIN | EPOLLOUT : EPOLLIN, tag);
  }
  // Closing is not enough while the process has a copy of the socket, as the warden makes.
  void remove(int fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  // A wait of -1 has no end.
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

// What happened on clients' lanes. Workers count their own requests.
struct LaneCounters {
  struct Disconnects {
    uint64_t count = 0;
    std::string last;  // Who it was, and why, for the log.
  };

  std::vector<Histogram> durations{kOpLabels.size(), Histogram(kSecondsBounds)};
  Histogram sends{kSecondsBounds};
  std::map<std::string, uint64_t> errors;          // By name, or "Cancelled".
  std::map<std::string, Disconnects> disconnects;  // By reason.
  uint64_t too_large = 0;
};

// It waits for no socket and for no job. Requests that arrive together are submitted together, and
// it drives the Executor for them, since waking another thread takes longer than a small read.
class IoThread {
 public:
  IoThread(Engine& engine, Clock::duration send_time);
  // Ends its connections, and waits for those of their jobs that have started.
  ~IoThread();

  // These are for any thread.
  void adopt(FileDescriptor socket, const ListenerConfig& config);
  // Ends each client's lane once it has no request.
  void drain();
  size_t client_lanes() const { return client_lanes_; }
  LaneCounters counters() const;

 private:
  using State = Connection::State;

  void run();
  bool poll_once(int milliseconds);
  int time_to_sleep();
  void handle_notifications();
  void open(std::unique_ptr<Connection> lane);
  template <class Work>
  void run_guarded(Connection& lane, Work work);
  void receive(Connection& lane);
  void start_request(Connection& lane);
  void submit(Connection& lane);
  bool reply_to_finished();
  void reply(Connection& lane);
  void send(Connection& lane);
  void set_state(Connection& lane, State state);

  void limit_partial_requests();
  void check_timeouts();
  void disconnect(Connection& lane, const char* reason, const std::string& why);
  void close(Connection& lane);
  template <class Change>
  void count(const Connection& lane, Change change);

  Engine& engine_;
  const Clock::duration send_time_;
  const int event_fd_ = engine_.executor().make_event_fd();  // For jobs, and for mail.

  // The thread's alone.
  Poller poller_;
  std::unordered_map<Connection*, std::unique_ptr<Connection>> lanes_;
  std::vector<Connection*> running_, closed_;
  std::unordered_set<Connection*>
      waiting_on_client_;  // Clients that are to send or read the rest of something.
  std::vector<Job*> batch_;
  bool draining_ = false, lingers_ = false;
  Clock::time_point timeouts_checked_, last_reply_;

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> adopted_;
  std::vector<Connection*> validated_;
  bool drain_requested_ = false;
  LaneCounters counters_;
  std::atomic<size_t> client_lanes_{0};
  std::atomic<bool> stopping_{false};

  std::optional<BackgroundThread> validation_thread_{std::in_place, "hotrows-check"};
  std::thread thread_;
};

}  // namespace hotrows::lanes
