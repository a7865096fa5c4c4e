#include "lanes/acceptor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

namespace hotrows::lanes {
namespace {

// The thread pauses this long after a failure to accept. When the process has no free file
// descriptors, a listener stays readable and the thread would otherwise spin.
constexpr std::chrono::milliseconds kAcceptPause(50);
constexpr std::chrono::seconds kKeyTimeout(10);
constexpr int kKeyTimeoutCheckMilliseconds = 500;
// Beyond this many connections without a key, the oldest is closed. An honest client sends its key
// almost at once.
constexpr size_t kMaxNewcomers = 1024;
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

// The comparison takes constant time, so that timing reveals nothing about the key.
bool is_key(const std::array<std::byte, kKeyBytes>& offered, const std::string& key) {
  volatile unsigned differences = 0;
  for (size_t i = 0; i < kKeyBytes; ++i) {
    differences = differences | (static_cast<uint8_t>(offered[i]) ^ static_cast<uint8_t>(key[i]));
  }
  return differences == 0;
}

}  // namespace

Acceptor::Acceptor(std::function<bool()> has_room, std::function<void(Socket, Rights)> adopt)
    : has_room_(std::move(has_room)),
      adopt_(std::move(adopt)),
      stop_fd_(eventfd(0, EFD_CLOEXEC), "eventfd") {
  poller_.add(stop_fd_.get(), nullptr);
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "hotrows-accept");
}

Acceptor::~Acceptor() {
  eventfd_write(stop_fd_.get(), 1);
  thread_.join();
}

void Acceptor::listen(FileDescriptor socket, ListenerConfig config) {
  if (config.write_key.size() != kKeyBytes || config.read_key.size() != kKeyBytes)
    throw std::logic_error("a lane's key has the wrong length");
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  std::lock_guard lock(mutex_);
  listeners_.push_back({std::move(socket), std::move(config)});
  poller_.add(listeners_.back().socket.get(), &listeners_.back());
}

void Acceptor::drain() {
  std::lock_guard lock(mutex_);
  for (Listener& listener : listeners_) {
    if (listener.config.for_workers || !listener.socket) continue;
    poller_.remove(listener.socket.get());
    listener.socket = {};
  }
}

LaneCounters Acceptor::counters() const {
  std::lock_guard lock(mutex_);
  return counters_;
}

void Acceptor::run() {
  block_sigpipe();
  while (true) {
    const int timeout = newcomers_.empty() ? -1 : kKeyTimeoutCheckMilliseconds;
    for (const epoll_event& event : poller_.wait(timeout)) {
      if (!event.data.ptr) return;
      std::unique_lock lock(mutex_);
      const auto is_source = [&](const Listener& each) { return &each == event.data.ptr; };
      if (const auto listener = std::ranges::find_if(listeners_, is_source);
          listener != listeners_.end()) {
        accept(*listener);
      } else {
        lock.unlock();  // A handshake is too slow to hold up a scrape of the counters.
        advance(*static_cast<Newcomer*>(event.data.ptr));
      }
    }
    // Newcomers are destroyed only here, when no pending event can refer to them.
    newcomers_.remove_if([](const Newcomer& each) { return !each.socket; });
    while (newcomers_.size() > kMaxNewcomers ||
           (!newcomers_.empty() && Clock::now() - newcomers_.front().arrived > kKeyTimeout)) {
      take_socket(newcomers_.front());
      newcomers_.pop_front();
    }
    if (std::exchange(out_of_sockets_, false)) std::this_thread::sleep_for(kAcceptPause);
  }
}

void Acceptor::accept(Listener& listener) try {
  if (!listener.socket) return;
  const int fd = accept4(listener.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
  FileDescriptor descriptor(fd, "accept");
  const ListenerConfig& config = listener.config;
  if (!config.for_workers && !has_room_()) return;
  set_socket_options(fd, config);
  newcomers_.push_back({Socket(std::move(descriptor), config.tls.get()), config});
  poller_.add(fd, &newcomers_.back());
  poller_.watch(fd, &newcomers_.back(), EPOLLOUT);
} catch (const std::exception&) {
  out_of_sockets_ = true;
}

void Acceptor::advance(Newcomer& newcomer) try {
  if (exchange_keys(newcomer)) authenticate(newcomer);
} catch (const Malformed& error) {
  const Socket socket = take_socket(newcomer);
  std::lock_guard lock(mutex_);
  counters_.disconnects["malformed"].add(socket.peer(), error.what());
} catch (const std::exception&) {
  take_socket(newcomer);
}

// Sends the greeting and receives the key as far as the socket allows. Returns whether the key is
// complete.
bool Acceptor::exchange_keys(Newcomer& newcomer) {
  Socket& socket = newcomer.socket;
  const std::string& greeting = newcomer.config.greeting;
  if (const size_t sent = newcomer.greeting_bytes; sent < greeting.size()) {
    const iovec rest{const_cast<char*>(greeting.data()) + sent, greeting.size() - sent};
    newcomer.greeting_bytes += socket.send({&rest, 1});
  }
  const bool greeted = newcomer.greeting_bytes == greeting.size();
  poller_.watch(socket.fd(), &newcomer,
                greeted || socket.send_waits_for_input() ? EPOLLIN : EPOLLOUT);
  if (greeted)
    newcomer.key_bytes += socket.receive(std::span(newcomer.key).subspan(newcomer.key_bytes));
  return newcomer.key_bytes == kKeyBytes;
}

void Acceptor::authenticate(Newcomer& newcomer) {
  const ListenerConfig& config = newcomer.config;
  const bool may_write = is_key(newcomer.key, config.write_key);
  if (!is_key(newcomer.key, config.read_key) && !may_write) {
    std::lock_guard lock(mutex_);
    ++counters_.errors["Denied"].count;
    throw Malformed("it sent the wrong key");
  }
  adopt_(take_socket(newcomer), {config.for_workers, may_write ? nullptr : config.write_denial});
}

Socket Acceptor::take_socket(Newcomer& newcomer) {
  if (newcomer.socket) poller_.remove(newcomer.socket.fd());
  return std::exchange(newcomer.socket, {});
}

}  // namespace hotrows::lanes
