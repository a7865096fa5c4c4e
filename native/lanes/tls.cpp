#include "lanes/tls.h"

#include "base/errors.h"
#include "base/format.h"

#ifdef HOTROWS_OPENSSL

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

namespace hotrows::lanes {
namespace {

template <class T, auto kFree>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;
using Certificate = Owned<X509, X509_free>;
using MemoryFile = Owned<BIO, BIO_free_all>;

// Returns the cause of this thread's last failure, and clears OpenSSL's queue of errors.
std::string take_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason ? reason : "OpenSSL gave no reason";
}

void require(bool succeeded, const char* what) {
  if (!succeeded) throw Unavailable(concat("OpenSSL cannot use ", what, " (", take_error(), ")"));
}

MemoryFile open_text(const std::string& text) {
  return MemoryFile(BIO_new_mem_buf(text.data(), text.size()));
}

std::vector<Certificate> read_certificates(const std::string& pem, const char* what) {
  const MemoryFile file = open_text(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509_AUX(file.get(), nullptr, nullptr, nullptr)) {
    certificates.emplace_back(next);
  }
  require(!certificates.empty(), what);
  ERR_clear_error();  // OpenSSL reports the end of the text as an error.
  return certificates;
}

// An `OpenSslSession` implements TlsSession with an SSL object.
class OpenSslSession final : public TlsSession {
 public:
  OpenSslSession(SSL_CTX* context, int socket) : ssl_(SSL_new(context)) {
    if (!ssl_ || !SSL_set_fd(ssl_.get(), socket)) throw std::runtime_error(take_error());
    SSL_set_accept_state(ssl_.get());
  }

  size_t read(std::span<std::byte> into) override {
    size_t count = 0;
    return SSL_read_ex(ssl_.get(), into.data(), into.size(), &count) ? count : check_blocked();
  }
  size_t write(std::span<const std::byte> bytes) override {
    size_t count = 0;
    return SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &count) ? count : check_blocked();
  }
  bool has_unread_bytes() const override { return SSL_pending(ssl_.get()) > 0; }
  bool wants_to_send() const override { return SSL_want_write(ssl_.get()); }

 private:
  // Returns 0 if the last call failed only because it would have blocked, and throws otherwise.
  size_t check_blocked() {
    const int error = SSL_get_error(ssl_.get(), 0);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
    std::string cause = take_error();
    if (error != SSL_ERROR_SSL) throw PeerClosed();
    if (const long result = SSL_get_verify_result(ssl_.get()); result != X509_V_OK)
      cause = X509_verify_cert_error_string(result);
    throw Malformed(concat("TLS failed (", cause, ")"));
  }

  const Owned<SSL, SSL_free> ssl_;
};

// An `OpenSslContext` implements TlsContext with an SSL_CTX.
class OpenSslContext final : public TlsContext {
 public:
  OpenSslContext(const std::string& certificates, const std::string& key,
                 const std::string& client_ca) {
    SSL_CTX* context = context_.get();
    // The SDK is the only client, so no older version of TLS is needed.
    require(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION), "TLS 1.3");
    // Without resumption, every connection has its certificate checked.
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    // Frames have lengths, so a connection that is cut short cannot pass for a whole request.
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    // Otherwise a peer could keep a thread inside one call, by sending only control records.
    SSL_CTX_clear_mode(context, SSL_MODE_AUTO_RETRY);
    use_identity(certificates, key);
    if (!client_ca.empty()) require_client_certificates(client_ca);
  }

  std::unique_ptr<TlsSession> accept(int socket) const override {
    return std::make_unique<OpenSslSession>(context_.get(), socket);
  }

 private:
  void use_identity(const std::string& certificates, const std::string& key) {
    const auto chain = read_certificates(certificates, "--tls-cert");
    require(SSL_CTX_use_certificate(context_.get(), chain[0].get()), "--tls-cert");
    for (const Certificate& issuer : std::span(chain).subspan(1)) {
      require(SSL_CTX_add1_chain_cert(context_.get(), issuer.get()), "--tls-cert");
    }
    char no_password[] = "";  // With null, OpenSSL would ask for one on the terminal.
    const Owned<EVP_PKEY, EVP_PKEY_free> parsed(
        PEM_read_bio_PrivateKey(open_text(key).get(), nullptr, nullptr, no_password));
    require(parsed && SSL_CTX_use_PrivateKey(context_.get(), parsed.get()), "--tls-key");
  }

  void require_client_certificates(const std::string& client_ca) {
    for (const Certificate& ca : read_certificates(client_ca, "--tls-client-ca")) {
      require(X509_STORE_add_cert(SSL_CTX_get_cert_store(context_.get()), ca.get()),
              "--tls-client-ca");
    }
    // gRPC trusts any certificate that it is given, even one that is not a root.
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context_.get()), X509_V_FLAG_PARTIAL_CHAIN);
    SSL_CTX_set_verify(context_.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }

  const Owned<SSL_CTX, SSL_CTX_free> context_{SSL_CTX_new(TLS_server_method())};
};

}  // namespace

std::unique_ptr<TlsContext> make_tls_context(const std::string& certificates,
                                             const std::string& key, const std::string& client_ca) {
  return std::make_unique<OpenSslContext>(certificates, key, client_ca);
}

std::string tls_library() { return concat("OpenSSL ", OpenSSL_version(OPENSSL_VERSION_STRING)); }

}  // namespace hotrows::lanes

#else

namespace hotrows::lanes {

std::unique_ptr<TlsContext> make_tls_context(const std::string&, const std::string&,
                                             const std::string&) {
  throw Unavailable("the server was built without OpenSSL's headers, which lanes need for TLS");
}

std::string tls_library() { return ""; }

}  // namespace hotrows::lanes

#endif
