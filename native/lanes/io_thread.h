// This file implements the event loop that serves lanes. A LaneServer runs one or more such
// threads.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lanes/connection.h"
#include "lanes/counters.h"
#include "lanes/poller.h"

namespace hotrows::lanes {

// An `IoThread` serves a set of lanes, and never blocks on a single socket or request. It submits
// the requests that arrive together as one batch, and drives the Executor for them itself, because
// waking another thread takes longer than a small read.
class IoThread {
 public:
  IoThread(Engine& engine, Transfers& transfers, Clock::duration send_time);
  // Closes all connections, withdraws their requests, and waits for those that have already
  // started.
  ~IoThread();

  // Takes over an authenticated socket. Any thread may call this method and the next three.
  void adopt(Socket socket, Rights rights);
  // Closes each client's lane as soon as it has no complete request to answer.
  void drain();
  size_t client_lanes() const { return client_lanes_; }
  LaneCounters counters() const;

 private:
  using State = LaneConnection::State;

  void run();
  bool poll_once(int milliseconds);
  int time_to_sleep();
  void handle_notifications();
  template <class Work>
  void run_guarded(LaneConnection& lane, Work work);
  template <class Work>
  void run_on_helper(LaneConnection& lane, State state, Work work);
  void set_state(LaneConnection& lane, State state);
  void watch(LaneConnection& lane, uint32_t events);
  template <class Change>
  void count(const LaneConnection& lane, Change change);
  void count_duration(const LaneConnection& lane);

  // These are the steps of a request, in order.
  void open(std::unique_ptr<LaneConnection> lane);
  void receive(LaneConnection& lane);
  void receive_body(LaneConnection& lane);
  void follow_transfer(LaneConnection& lane);
  void start_request(LaneConnection& lane);
  void submit(LaneConnection& lane);
  bool reply_to_finished();
  void reply(LaneConnection& lane);
  void start_sending(LaneConnection& lane);
  void send(LaneConnection& lane);
  void release_transfer(LaneConnection& lane);
  void release(std::shared_ptr<void> memory, size_t bytes);

  void check_timeouts();
  void disconnect(LaneConnection& lane, const char* reason, const std::string& why);
  void dismiss(LaneConnection& lane);
  void close(LaneConnection& lane);

  Engine& engine_;
  Transfers& transfers_;
  const Clock::duration send_time_;
  // Finished requests and other threads signal this eventfd to wake the thread.
  const int event_fd_ = engine_.executor().make_event_fd();

  // Only the I/O thread uses this group of fields.
  Poller poller_;
  std::unordered_map<LaneConnection*, std::unique_ptr<LaneConnection>> lanes_;
  std::vector<LaneConnection*> running_, closed_;
  // These lanes are subject to timeouts, because their client has yet to send the rest of a request
  // or to read the rest of a reply. They include all lanes that wait for another lane.
  std::unordered_set<LaneConnection*> waiting_on_client_;
  std::vector<Exchange*> batch_;
  bool lingers_ = false;
  Clock::time_point timeouts_checked_, last_reply_, spin_until_;

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<LaneConnection>> adopted_;
  std::vector<LaneConnection*> back_from_helper_;
  LaneCounters counters_;
  std::atomic<size_t> client_lanes_{0};
  std::atomic<bool> draining_{false}, stopping_{false};

  // These threads do what would hold up the other lanes: they pin and free large blocks of memory,
  // and validate large requests. Huge messages have their own, so that the rest do not wait for
  // them.
  std::optional<BackgroundThread> helper_{std::in_place, "hotrows-check"};
  std::optional<BackgroundThread> huge_helper_{std::in_place, "hotrows-check"};
  std::thread thread_;
};

}  // namespace hotrows::lanes
