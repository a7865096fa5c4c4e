#include "lanes/connection.h"

#include <netdb.h>
#include <sys/socket.h>

#include <utility>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

// These limit how much one connection transfers before the I/O thread serves the others.
constexpr size_t kBytesPerSend = size_t{512} << 10;
constexpr size_t kBuffersPerSend = 128;
constexpr int kCallsPerReceive = 4;

constexpr size_t kHeaderBytes = sizeof(RequestHeader);

Memory unpinned(size_t bytes) {
  return Memory(new std::byte[bytes], [](std::byte* block) { delete[] block; });
}

// Returns the bytes that a socket call transferred, or 0 if it would have blocked. Throws
// PeerClosed.
size_t bytes_transferred(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw PeerClosed();
}

}  // namespace

std::span<std::byte> FrameReader::free_space() {
  if (filled_ < kHeaderBytes)
    return std::as_writable_bytes(std::span(&frame_.header, 1)).subspan(filled_);
  return std::span(frame_.body.get(), frame_.header.size).subspan(filled_ - kHeaderBytes);
}

std::optional<Frame> FrameReader::advance(size_t count) {
  const RequestHeader& header = frame_.header;
  if (count == 0 || (filled_ += count) < kHeaderBytes) return std::nullopt;
  if (filled_ == kHeaderBytes) {
    check_header();
    frame_.body =
        header.kind == RequestKind::kRows ? staging_.take(header.size) : unpinned(header.size);
  }
  if (filled_ < kHeaderBytes + header.size) return std::nullopt;
  filled_ = 0;
  Frame whole = std::exchange(frame_, {});
  if (authenticated_) return whole;
  check_key(whole.bytes());
  return std::nullopt;
}

void FrameReader::check_header() const {
  const RequestHeader& header = frame_.header;
  const bool padding_is_zero = !(header.zeros[0] | header.zeros[1] | header.zeros[2]);
  if (!authenticated_) {
    if (padding_is_zero && header.kind == RequestKind::kKey && header.size == config_.key.size())
      return;
    throw Malformed("it did not begin with a key");
  }
  const RequestKind last = config_.for_workers ? RequestKind::kRelease : RequestKind::kRows;
  // Client 0 is rejected because it stands for the server's own process, which may use the whole
  // queue.
  if (!padding_is_zero || header.kind == RequestKind::kKey || header.kind > last ||
      header.client == 0) {
    throw Malformed("it sent something other than a read");
  }
  if (header.size > config_.largest_request) {
    throw Malformed(concat("it announced a request of ", format_bytes(header.size),
                           ", over a lane's limit of ", format_bytes(config_.largest_request)));
  }
}

void FrameReader::check_key(Bytes offered) {
  // The comparison takes constant time, so that timing reveals nothing about the key.
  volatile unsigned differences = 0;
  for (size_t i = 0; i < offered.size(); ++i) {
    differences = differences | (static_cast<uint8_t>(offered[i]) ^ uint8_t(config_.key[i]));
  }
  if (differences) throw WrongKey();
  authenticated_ = true;
}

void Connection::greet() {
  const std::string& greeting = config.greeting;
  if (greeting.empty()) return;
  // A new socket's buffer always has room for the greeting.
  const ssize_t sent = ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
  if (bytes_transferred(sent) != greeting.size()) throw PeerClosed();
}

std::optional<Frame> Connection::receive() {
  for (int call = 0; call < kCallsPerReceive; ++call) {
    const std::span space = reader.free_space();
    const size_t count = bytes_transferred(
        recv(socket.get(), space.data(), std::min(space.size(), kBytesPerSend), 0));
    if (count) last_activity = Clock::now();
    if (std::optional<Frame> frame = reader.advance(count)) {
      queue_slot.reset();
      if (frame->header.kind != RequestKind::kRelease) return frame;
    }
    if (count < space.size()) break;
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
  if (const size_t count = bytes_transferred(sendmsg(socket.get(), &message, MSG_NOSIGNAL))) {
    exchange->sent(count);
    last_activity = Clock::now();
  }
  return exchange->unsent().empty();
}

std::string Connection::peer() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (getpeername(socket.get(), generic, &size) ||
      getnameinfo(generic, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV)) {
    return "a client";
  }
  return concat(host, ":", port);
}

}  // namespace hotrows::lanes
