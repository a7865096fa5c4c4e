// This file wraps OpenSSL, which does all of a lane's cryptography. A build without OpenSSL has the
// same interface, and cannot make a TlsContext.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string>

namespace hotrows::lanes {

// `PeerClosed` reports that the peer closed the connection or that the socket failed.
struct PeerClosed : std::runtime_error {
  PeerClosed() : std::runtime_error("it hung up") {}
};
// `Malformed` reports a violation of TLS or of the lane's protocol, after which the connection must
// be closed.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A `TlsSession` is the server's end of a TLS connection on a non-blocking socket. Its first reads
// or writes perform the handshake. Both return 0 if they would block, and may throw PeerClosed or
// Malformed.
class TlsSession {
 public:
  virtual ~TlsSession() = default;

  virtual size_t read(std::span<std::byte> into) = 0;
  // After a result of 0, the next call must offer the same bytes again.
  virtual size_t write(std::span<const std::byte> bytes) = 0;
  // Returns whether decrypted bytes are waiting, which epoll cannot see.
  virtual bool has_unread_bytes() const = 0;
  // Returns whether the last call blocked on sending rather than on receiving.
  virtual bool wants_to_send() const = 0;
};

// A `TlsContext` holds the server's certificates and its rules for clients' certificates.
class TlsContext {
 public:
  virtual ~TlsContext() = default;

  virtual std::unique_ptr<TlsSession> accept(int socket) const = 0;
};

// Takes PEM text. Unless `client_ca` is empty, each client must have a certificate that it signed.
// Throws Unavailable, with a message that says why lanes cannot use TLS.
std::unique_ptr<TlsContext> make_tls_context(const std::string& certificates,
                                             const std::string& key, const std::string& client_ca);
// Returns the name and version of the TLS library, or an empty string if the build has none.
std::string tls_library();

}  // namespace hotrows::lanes
