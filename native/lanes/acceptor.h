// This file accepts lanes and authenticates them.
#pragma once

#include <list>
#include <thread>

#include "lanes/counters.h"
#include "lanes/poller.h"
#include "lanes/socket.h"
#include "lanes/transfer.h"

namespace hotrows::lanes {

// A `ListenerConfig` says how the peers of one listening socket authenticate.
struct ListenerConfig {
  std::string greeting;
  std::string write_key, read_key;  // Each has kKeyBytes bytes.
  // This is the reply to a write on a lane that has the read key.
  std::shared_ptr<const Failure> write_denial;
  bool for_workers = false;
  std::shared_ptr<const TlsContext> tls = {};
};

// An `Acceptor` has a thread that accepts connections, and takes each through its TLS handshake,
// the greeting and the key. Only then does a connection reach an I/O thread, so strangers and their
// handshakes cannot delay any request.
class Acceptor {
 public:
  // The acceptor's thread calls `has_room` before it greets a client, and passes each authenticated
  // connection to `adopt`.
  Acceptor(std::function<bool()> has_room, std::function<void(Socket, Rights)> adopt);
  ~Acceptor();

  // Takes ownership of a listening socket.
  void listen(FileDescriptor socket, ListenerConfig config);
  // Stops accepting clients. Workers may still connect.
  void drain();
  LaneCounters counters() const;

 private:
  // A `Listener` is a listening socket and the settings for its connections.
  struct Listener {
    FileDescriptor socket;
    ListenerConfig config;
  };
  // A `Newcomer` is a connection that has not yet sent its key.
  struct Newcomer {
    Socket socket;
    const ListenerConfig& config;
    Clock::time_point arrived = Clock::now();
    size_t greeting_bytes = 0, key_bytes = 0;
    std::array<std::byte, kKeyBytes> key = {};
  };

  void run();
  void accept(Listener& listener);
  void advance(Newcomer& newcomer);
  bool exchange_keys(Newcomer& newcomer);
  void authenticate(Newcomer& newcomer);
  Socket take_socket(Newcomer& newcomer);

  const std::function<bool()> has_room_;
  const std::function<void(Socket, Rights)> adopt_;
  const FileDescriptor stop_fd_;
  Poller poller_;
  mutable std::mutex mutex_;
  // These are lists because connections and events refer to their elements. The oldest newcomer is
  // first.
  std::list<Listener> listeners_;
  std::list<Newcomer> newcomers_;
  bool out_of_sockets_ = false;
  LaneCounters counters_;
  std::thread thread_;
};

}  // namespace hotrows::lanes
