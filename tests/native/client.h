// This file has the stress test's clients, which speak the lane protocol on blocking Unix sockets.
#pragma once

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <numeric>
#include <random>

#include "lanes/server.h"
#include "support.h"

namespace hotrows::testing {

using Random = std::mt19937_64;

inline const std::string kGreeting = "hello\n", kWriteKey(lanes::kKeyBytes, 'w'),
                         kReadKey(lanes::kKeyBytes, 'r');

// `Port` names the three sockets on which the server listens.
enum class Port { kPlain, kTls, kWorkers };

inline sockaddr_un address(Port port) {
  sockaddr_un named{AF_UNIX, {}};
  snprintf(named.sun_path + 1, sizeof named.sun_path - 1, "hotrows-%d-%d", getpid(), int(port));
  return named;
}

// An `Identity` is a new key with a self-signed certificate, which can therefore be its own CA.
struct Identity {
  Identity() {
    EVP_PKEY* key = EVP_EC_gen("P-256");
    X509* certificate = X509_new();
    X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 86400);
    X509_NAME* name = X509_NAME_new();
    X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, reinterpret_cast<const uint8_t*>("a"), -1,
                               -1, 0);
    BIO* file = BIO_new(BIO_s_mem());
    require(X509_set_subject_name(certificate, name) && X509_set_issuer_name(certificate, name) &&
                X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()) &&
                PEM_write_bio_X509(file, certificate) &&
                PEM_write_bio_PrivateKey(file, key, nullptr, nullptr, 0, nullptr, nullptr) &&
                SSL_CTX_use_certificate(client.get(), certificate) &&
                SSL_CTX_use_PrivateKey(client.get(), key),
            "cannot make a certificate");
    char* text;
    const size_t size = BIO_get_mem_data(file, &text);
    pem.assign(text, size);
    BIO_free(file);
    X509_NAME_free(name);
    X509_free(certificate);
    EVP_PKEY_free(key);
  }

  std::string pem;  // This has the certificate and the key.
  // These are the settings of a client that presents the certificate.
  const std::shared_ptr<SSL_CTX> client{SSL_CTX_new(TLS_client_method()), SSL_CTX_free};
};

inline const Identity kTrusted, kUntrusted;

// A `Lane` is one connection. Its methods return false or too few bytes once it has been closed.
class Lane {
 public:
  explicit Lane(Port port) : port_(port) {
    const sockaddr_un to = address(port);
    connected_ = !connect(socket_.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to);
  }

  // Goes through the handshake, if the port has TLS, and then the greeting and the key.
  bool authenticate(const std::string& key = kWriteKey, const Identity& identity = kTrusted) {
    if (!connected_) return false;
    if (port_ == Port::kTls) {
      ssl_.reset(SSL_new(identity.client.get()));
      SSL_set_fd(ssl_.get(), socket_.get());
      SSL_set_connect_state(ssl_.get());
    }
    return (port_ == Port::kWorkers || receive(kGreeting.size()) == kGreeting) && send(key);
  }

  bool send(const std::string& bytes) {
    if (!ssl_) return send_plain(bytes);
    ERR_clear_error();
    return SSL_write(ssl_.get(), bytes.data(), bytes.size()) > 0;
  }
  // Sends a frame or its start. A worker's header also has the address of a client.
  bool send_frame(std::string bytes) {
    if (port_ == Port::kWorkers && bytes.size() >= sizeof(lanes::RequestHeader))
      bytes.insert(sizeof(lanes::RequestHeader), sizeof(ClientAddress), 'a');
    return send(bytes);
  }
  bool send_plain(const std::string& bytes) {
    return ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  std::string receive(size_t size) {
    std::string bytes(size, 0);
    size_t at = 0;
    while (at < size) {
      const ssize_t count = ssl_ ? SSL_read(ssl_.get(), &bytes[at], size - at)
                                 : recv(socket_.get(), &bytes[at], size - at, 0);
      if (count <= 0) break;
      at += count;
    }
    bytes.resize(at);
    return bytes;
  }

 private:
  Port port_;
  bool connected_;
  FileDescriptor socket_{socket(AF_UNIX, SOCK_STREAM, 0), "socket"};
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_{nullptr, SSL_free};
};

// Returns the bytes with which a TLS client starts its handshake.
inline std::string client_hello() {
  const std::unique_ptr<SSL, void (*)(SSL*)> ssl(SSL_new(kTrusted.client.get()), SSL_free);
  BIO* sent = BIO_new(BIO_s_mem());
  SSL_set_bio(ssl.get(), BIO_new(BIO_s_mem()), sent);
  SSL_connect(ssl.get());
  char* bytes;
  const size_t size = BIO_get_mem_data(sent, &bytes);
  return {bytes, size};
}

// A `Reply` is the outcome of a request. It has no status if a lane closed without saying more.
struct Reply {
  std::optional<lanes::ReplyStatus> status = {};
  std::string body = {};
  bool in_parts = false;
};

// A `Client` spreads each request over a random number of its lanes, in a random order.
class Client {
 public:
  Client(Random& random, uint64_t number, Port port, const std::string& key = kWriteKey)
      : random_(random), number_(number) {
    const size_t count = port == Port::kWorkers ? 1 : 1 + random() % lanes::kMaxParts;
    while (lanes_.size() < count && open_) open_ = lanes_.emplace_back(port).authenticate(key);
  }

  void send(const std::string& bytes) { lanes_[0].send_frame(bytes); }

  Reply call(Method method, const std::string& body) {
    const uint8_t parts = random_() % 2 ? 1 : 1 + random_() % lanes_.size();
    const auto request = header_for(method, body, number_, parts, random_());
    std::vector<uint8_t> order(parts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const uint8_t part : order) {
      if (!open_ || !lanes_[part].send_frame(frame(request, body, part)))
        return {lanes::ReplyStatus::kNotRun, "", parts > 1};
    }
    Reply reply{.in_parts = parts > 1};
    for (uint8_t part = 0; part < parts; ++part) {
      lanes::ReplyHeader header;
      const std::string start = lanes_[part].receive(sizeof header);
      if (start.size() < sizeof header) return {};
      memcpy(&header, start.data(), sizeof header);
      require(!part || reply.status == header.status, "the parts of a reply disagree");
      reply.status = header.status;
      if (header.status == lanes::ReplyStatus::kNotRun) break;
      const auto [first, last] = lanes::range_of_part(header.size, part, parts);
      reply.body += lanes_[part].receive(last - first);
      if (reply.body.size() < last) return {};
    }
    return reply;
  }

 private:
  Random& random_;
  const uint64_t number_;
  std::vector<Lane> lanes_;
  bool open_ = true;
};

}  // namespace hotrows::testing
