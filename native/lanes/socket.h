// This file moves bytes on a lane's non-blocking socket, with or without TLS.
#pragma once

#include <sys/uio.h>

#include "base/file_descriptor.h"
#include "lanes/tls.h"

namespace hotrows::lanes {

// A `Socket` is an accepted connection. `receive` and `send` return how many bytes they moved,
// which is 0 if they would block. They may throw PeerClosed or Malformed.
class Socket {
 public:
  Socket() = default;
  // `tls` is null for a plain connection.
  Socket(FileDescriptor descriptor, const TlsContext* tls);

  size_t receive(std::span<std::byte> into);
  size_t send(std::span<const iovec> buffers);
  // Returns whether bytes have arrived that epoll will not report.
  bool has_unread_bytes() const { return tls_ && tls_->has_unread_bytes(); }
  // Returns whether a `send` that blocked is waiting for the peer's part of the TLS handshake.
  bool send_waits_for_input() const { return tls_ && !tls_->wants_to_send(); }

  // Returns how many of the bytes that `send` has taken the peer has yet to acknowledge.
  size_t unacknowledged_bytes() const;

  int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return bool(descriptor_); }
  // Returns the peer's address, for log messages.
  std::string peer() const;

 private:
  size_t send_encrypted(std::span<const iovec> buffers);

  FileDescriptor descriptor_;
  std::unique_ptr<TlsSession> tls_;
};

// Keeps a write to a closed socket from raising SIGPIPE on this thread. OpenSSL's writes do not
// pass MSG_NOSIGNAL.
void block_sigpipe();

}  // namespace hotrows::lanes
