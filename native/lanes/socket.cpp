#include "lanes/socket.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

constexpr size_t kTlsRecordBytes = size_t{16} << 10;

size_t bytes_transferred(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw PeerClosed();
}

}  // namespace

Socket::Socket(FileDescriptor descriptor, const TlsContext* tls)
    : descriptor_(std::move(descriptor)), tls_(tls ? tls->accept(fd()) : nullptr) {}

size_t Socket::receive(std::span<std::byte> into) {
  return tls_ ? tls_->read(into) : bytes_transferred(recv(fd(), into.data(), into.size(), 0));
}

size_t Socket::send(std::span<const iovec> buffers) {
  if (tls_) return send_encrypted(buffers);
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(buffers.data());
  message.msg_iovlen = buffers.size();
  return bytes_transferred(sendmsg(fd(), &message, MSG_NOSIGNAL));
}

// Sends one record. Each record costs both ends a system call, so short buffers are joined.
size_t Socket::send_encrypted(std::span<const iovec> buffers) {
  if (buffers[0].iov_len >= kTlsRecordBytes)
    return tls_->write({static_cast<const std::byte*>(buffers[0].iov_base), kTlsRecordBytes});
  std::array<std::byte, kTlsRecordBytes> record;
  size_t size = 0;
  for (const iovec& buffer : buffers) {
    const size_t count = std::min(buffer.iov_len, record.size() - size);
    memcpy(record.data() + size, buffer.iov_base, count);
    size += count;
  }
  return tls_->write({record.data(), size});
}

size_t Socket::unacknowledged_bytes() const {
  int bytes = 0;
  return ioctl(fd(), SIOCOUTQ, &bytes) ? 0 : bytes;
}

std::string Socket::peer() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (getpeername(fd(), generic, &size) ||
      getnameinfo(generic, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV)) {
    return "a client";
  }
  return concat(host, ":", port);
}

void block_sigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace hotrows::lanes
