#include "lanes/connection.h"

#include <netdb.h>
#include <sys/socket.h>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

// What one connection may move before the others have their turn.
constexpr size_t kTurnBytes = size_t{512} << 10;
constexpr size_t kTurnPieces = 128;
constexpr int kTurnCalls = 4;

// Returns the bytes that a call moved, which are none if it would have had to wait.
size_t moved_by(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw HungUp();
}

}  // namespace

void Connection::greet() {
  const std::string& greeting = door.greeting;
  if (greeting.empty()) return;
  // A new socket always has room for this much.
  const ssize_t sent = ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
  if (moved_by(sent) != greeting.size()) throw HungUp();
}

std::optional<Frame> Connection::receive() {
  for (int call = 0; call < kTurnCalls; ++call) {
    const std::span room = reader.room();
    const size_t count =
        moved_by(recv(socket.get(), room.data(), std::min(room.size(), kTurnBytes), 0));
    if (count) moved = Clock::now();
    if (std::optional<Frame> frame = reader.filled(count)) {
      place.reset();
      if (frame->head.ask != Ask::kRelease) return frame;
    }
    if (count < room.size()) break;
  }
  return std::nullopt;
}

bool Connection::send() {
  std::array<iovec, kTurnPieces> pieces;
  msghdr message{};
  message.msg_iov = pieces.data();
  size_t left = kTurnBytes;
  for (const iovec& piece : exchange->unsent()) {
    if (left == 0 || message.msg_iovlen == pieces.size()) break;
    const size_t size = std::min(piece.iov_len, left);
    pieces[message.msg_iovlen++] = {piece.iov_base, size};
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
  return text(host, ":", port);
}

}  // namespace hotrows::lanes
