#include "lanes/server.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

namespace hotrows::lanes {
namespace {

// The acceptor pauses this long after a failure. When the process has no free file descriptors, a
// listener stays readable and the thread would otherwise spin.
constexpr std::chrono::milliseconds kAcceptPause(50);
constexpr int kKeepaliveSeconds = 120;  // This matches the gRPC server's setting.
constexpr int kWorkerBufferBytes = 4 << 20;

void set_socket_options(int socket, const ListenerConfig& config) {
  const auto set = [&](int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
  };
  // Workers use Unix sockets, whose buffers do not grow automatically as TCP's do.
  if (config.for_workers) return set(SOL_SOCKET, SO_SNDBUF, kWorkerBufferBytes);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
}

}  // namespace

LaneServer::LaneServer(Engine& engine, const LaneOptions& options)
    : options_(options), event_fd_(engine.executor().make_event_fd()) {
  for (size_t i = 0; i < options.threads; ++i) {
    threads_.push_back(std::make_unique<IoThread>(engine, from_seconds(options.send_seconds)));
  }
  poller_.add(event_fd_, nullptr);
  acceptor_ = std::thread([this] { run(); });
  pthread_setname_np(acceptor_.native_handle(), "hotrows-accept");
}

LaneServer::~LaneServer() {
  eventfd_write(event_fd_, 1);
  acceptor_.join();
}

void LaneServer::listen(FileDescriptor socket, ListenerConfig config) {
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  std::lock_guard lock(mutex_);
  listeners_.push_back({std::move(socket), std::move(config)});
  poller_.add(listeners_.back().socket.get(), &listeners_.back());
}

void LaneServer::drain() {
  std::lock_guard lock(mutex_);
  for (Listener& listener : listeners_) {
    if (listener.config.for_workers || !listener.socket) continue;
    poller_.remove(listener.socket.get());
    listener.socket = {};
  }
  for (const auto& thread : threads_) thread->drain();
}

size_t LaneServer::client_lanes() const {
  size_t count = 0;
  for (const auto& thread : threads_) count += thread->client_lanes();
  return count;
}

std::vector<LaneCounters> LaneServer::counters() const {
  std::vector<LaneCounters> all;
  for (const auto& thread : threads_) all.push_back(thread->counters());
  return all;
}

void LaneServer::run() {
  while (true) {
    for (const epoll_event& event : poller_.wait(-1)) {
      if (!event.data.ptr) return;
      if (!accept(*static_cast<Listener*>(event.data.ptr))) {
        std::this_thread::sleep_for(kAcceptPause);
      }
    }
  }
}

// Accepts one connection, and returns false if that failed and the caller should pause.
bool LaneServer::accept(Listener& listener) try {
  std::lock_guard lock(mutex_);
  if (!listener.socket) return true;
  const int fd = accept4(listener.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return true;
  FileDescriptor socket(fd, "accept");
  if (!listener.config.for_workers && client_lanes() >= options_.max_lanes) return true;
  set_socket_options(fd, listener.config);
  threads_[accepted_++ % threads_.size()]->adopt(std::move(socket), listener.config);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace hotrows::lanes
