#include "lanes/server.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

namespace hotrows::lanes {
namespace {

// After the process has run out of files, when a listener stays readable.
constexpr std::chrono::milliseconds kAcceptPause(50);
constexpr int kKeepaliveSeconds = 120;  // As gRPC's.
constexpr int kWorkerBufferBytes = 4 << 20;

void tune(int socket, const Door& door) {
  const auto set = [&](int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
  };
  // A Unix socket's buffer does not grow by itself.
  if (door.for_workers) return set(SOL_SOCKET, SO_SNDBUF, kWorkerBufferBytes);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
}

}  // namespace

Lanes::Lanes(Engine& engine, const Options& options)
    : options_(options), bell_(engine.executor().make_bell()) {
  const auto send_time = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(options.send_seconds));
  for (size_t i = 0; i < options.threads; ++i) {
    threads_.push_back(std::make_unique<IoThread>(engine, send_time));
  }
  poller_.add(bell_, nullptr);
  acceptor_ = std::thread([this] { run(); });
  pthread_setname_np(acceptor_.native_handle(), "hotrows-accept");
}

Lanes::~Lanes() {
  eventfd_write(bell_, 1);
  acceptor_.join();
}

void Lanes::listen(Descriptor socket, Door door) {
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  std::lock_guard lock(mutex_);
  listeners_.push_back({std::move(socket), std::move(door)});
  poller_.add(listeners_.back().socket.get(), &listeners_.back());
}

void Lanes::drain() {
  std::lock_guard lock(mutex_);
  for (Listener& listener : listeners_) {
    if (listener.door.for_workers || !listener.socket) continue;
    poller_.remove(listener.socket.get());
    listener.socket = {};
  }
  for (const auto& thread : threads_) thread->drain();
}

size_t Lanes::client_lanes() const {
  size_t count = 0;
  for (const auto& thread : threads_) count += thread->client_lanes();
  return count;
}

std::vector<Counts> Lanes::counts() const {
  std::vector<Counts> all;
  for (const auto& thread : threads_) all.push_back(thread->counts());
  return all;
}

void Lanes::run() {
  while (true) {
    for (const epoll_event& event : poller_.wait(-1)) {
      if (!event.data.ptr) return;
      if (!accept(*static_cast<Listener*>(event.data.ptr))) {
        std::this_thread::sleep_for(kAcceptPause);
      }
    }
  }
}

bool Lanes::accept(Listener& listener) try {
  std::lock_guard lock(mutex_);
  if (!listener.socket) return true;
  const int fd = accept4(listener.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return true;
  Descriptor socket(fd, "accept");
  if (!listener.door.for_workers && client_lanes() >= options_.most_lanes) return true;
  tune(fd, listener.door);
  threads_[accepted_++ % threads_.size()]->adopt(std::move(socket), listener.door);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace hotrows::lanes
