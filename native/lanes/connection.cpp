#include "lanes/connection.h"

#include <netdb.h>
#include <sys/socket.h>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

// What one connection may move before the others have their turn.
constexpr size_t kBytesPerSend = size_t{512} << 10;
constexpr size_t kBuffersPerSend = 128;
constexpr int kCallsPerReceive = 4;

// Returns the bytes that a call moved, which are none if it would have had to wait.
size_t moved_by(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw PeerClosed();
}

}  // namespace

void Connection::greet() {
  const std::string& greeting = config.greeting;
  if (greeting.empty()) return;
  // A new socket always has room for this much.
  const ssize_t sent = ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
  if (moved_by(sent) != greeting.size()) throw PeerClosed();
}

std::optional<Frame> Connection::receive() {
  for (int call = 0; call < kCallsPerReceive; ++call) {
    const std::span room = reader.room();
    const size_t count =
        moved_by(recv(socket.get(), room.data(), std::min(room.size(), kBytesPerSend), 0));
    if (count) moved = Clock::now();
    if (std::optional<Frame> frame = reader.filled(count)) {
      queue_slot.reset();
      if (frame->header.kind != RequestKind::kRelease) return frame;
    }
    if (count < room.size()) break;
  }
  return std::nullopt;
}

bool Connection::send() {
  std::array<iovec, kBuffersPerSend> buffers;
  msghdr message{};
  message.msg_iov = buffers.data();
  size_t left = kBytesPerSend;
  for (const iovec& buffer : exchange->unsent()) {
    if (left == 0 || message.msg_iovlen == buffers.size()) break;
    const size_t size = std::min(buffer.iov_len, left);
    buffers[message.msg_iovlen++] = {buffer.iov_base, size};
    left -= size;
  }
  if (const size_t count = moved_by(sendmsg(socket.get(), &message, MSG_NOSIGNAL))) {
    exchange->sent(count);
    moved = Clock::now();
  }
  return exchange->unsent().empty();
}

std::string Connection::peer() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  auto* plain = reinterpret_cast<sockaddr*>(&address);
  if (getpeername(socket.get(), plain, &size) ||
      getnameinfo(plain, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV)) {
    return "a client";
  }
  return concat(host, ":", port);
}

}  // namespace hotrows::lanes
