"""This module reads and checks TLS certificates and keys.

Without these checks, gRPC would report only that a handshake failed.
"""

import base64
import os
import re
import ssl
from typing import TypeAlias

from hotrows._common.credentials import decode_text
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief

Pem: TypeAlias = str | os.PathLike[str] | bytes
_MAX_FILE_BYTES = 16 << 20
_OUT_OF_DATE = 9, 10  # OpenSSL's codes for "not yet valid" and "expired".
# This matches the DER encoding of an Ed25519 or Ed448 public key.
_EDWARDS_KEY = re.compile(rb"\x30\x05\x06\x03\x2b\x65(\x70\x03\x21|\x71\x03\x3a)")


def _read(what: str, source: Pem) -> bytes:
    if not isinstance(source, bytes):
        try:
            with open(source, "rb") as file:
                source = file.read(_MAX_FILE_BYTES)
        except OSError as error:
            raise InvalidRequest(
                f"cannot read {what}, {brief(os.fspath(source))}: {error.strerror}"
            ) from None
    lines = (line.strip() for line in decode_text(source).splitlines())
    return "".join(f"{line}\n" for line in lines if line).encode("ascii", errors="replace")


def read_certificates(what: str, source: Pem) -> bytes:
    """Return the PEM certificates from a path or bytes, after checking that they parse."""
    pem = _read(what, source)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, ValueError):
        raise InvalidRequest(
            f"{what} is not a certificate in PEM form (-----BEGIN CERTIFICATE-----)"
        ) from None
    return pem


def _check_handshake(what: str, server_context: ssl.SSLContext, certificates: bytes) -> None:
    """Try a handshake in memory, and reject a key with which every handshake would fail."""
    first = certificates[certificates.index(b"-----BEGIN CERTIFICATE") :].partition(b"-----END")[0]
    if _EDWARDS_KEY.search(base64.b64decode(first.partition(b"\n")[2])):
        raise InvalidRequest(f"{what} is an EdDSA key, which gRPC cannot use; use ECDSA or RSA")
    peer = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    peer.check_hostname = False
    peer.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    peer.load_verify_locations(cadata=certificates.decode())
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = peer.wrap_bio(to_client, to_server)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    for end in (client, server, client):
        try:
            end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in _OUT_OF_DATE:
                raise InvalidRequest(
                    f"the certificate of {what} is out of date ({error.verify_message}); renew it"
                ) from None
        except ssl.SSLError:  # This usually means that one side is waiting for the other.
            pass


def _has_memfd() -> bool:
    return hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


def load_key(what: str, context: ssl.SSLContext, certificates: bytes, key: bytes) -> None:
    """Give a context its certificates and private key, which are PEM text."""

    def reject_password() -> bytes:
        raise InvalidRequest(f"{what} is encrypted; remove its password with `openssl pkey`")

    # The ssl module reads keys only from files. A memfd keeps the key off the disk.
    if not _has_memfd():
        raise OSError(f"this system has no memfd, through which to load {what}")
    with open(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(certificates + key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=reject_password)


def read_key(what: str, source: Pem, certificates: bytes) -> bytes:
    """Return a PEM private key. Where memfd is available, check it against the certificates."""
    pem = _read(what, source)
    if not _has_memfd():
        return pem
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        load_key(what, server_context, certificates, pem)
    except ssl.SSLError as error:
        if b"PRIVATE KEY-----" in pem and error.reason:
            raise InvalidRequest(
                f"{what} does not go with the certificate ({error.reason}), which must come "
                "before any others in its file"
            ) from None
        raise InvalidRequest(f"{what} is not a private key in PEM form") from None
    _check_handshake(what, server_context, certificates)
    return pem
