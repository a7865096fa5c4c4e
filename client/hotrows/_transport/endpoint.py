"""This module describes where a server is, and which credentials a client presents to it."""

import dataclasses
import os
import re
import ssl
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from hotrows._common.certificates import load_key, read_certificates, read_key
from hotrows._common.credentials import checked_token, environment_token
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._tls import TLS
from hotrows._wire.grpc_calls import OPTIONS

_known: "weakref.WeakValueDictionary[bytes, Endpoint]" = weakref.WeakValueDictionary()


def host_and_port(address: str) -> tuple[str, int] | None:
    """Return the host and the port of an address, or None for gRPC's other address forms."""
    form = r"(?:dns:///|dns:(?=.+:)|ipv[46]:)?(?:\[([^\]]+)\]|([^:/,]+))(?::([0-9]{1,9}))?"
    match = re.fullmatch(form, address)
    return (match[1] or match[2], int(match[3] or 443)) if match else None


def checked_endpoint(
    address: str, token: str | None, tls: TLS | bool | None, lanes: bool
) -> "Endpoint":
    """Return an endpoint after reading its TLS files, so that `connect` reports bad files.

    The constructor does not read them, because unpickling must work without them.
    """
    endpoint = Endpoint(address, token, tls, lanes)
    endpoint.pems()
    return endpoint


class Endpoint:
    """An `Endpoint` is a server's address together with the client's token and TLS settings.

    Workers that `multiprocessing` starts receive the secrets. Every other pickle omits them,
    because a model's checkpoint holds its table handles and must not hold a token.
    """

    def __init__(
        self, address: str, token: str | None, tls: TLS | bool | None, lanes: bool
    ) -> None:
        if (
            not isinstance(address, str)
            or not address
            or address.startswith(("http://", "https://"))
        ):
            raise InvalidRequest(
                f"the address must be like 'localhost:50051', not {brief(address)}"
            )
        if not (tls is None or isinstance(tls, TLS | bool)):
            raise InvalidRequest(f"tls must be True or a hotrows.TLS, not {type(tls).__name__}")
        if not isinstance(lanes, bool):
            raise InvalidRequest(f"lanes must be True or False, not {brief(lanes)}")
        self.address = address
        self.lanes = lanes
        self.tls = TLS() if tls is True else tls or None
        if token is None:
            self._token = environment_token("HOTROWS_TOKEN", may_be_empty=True)
        else:
            self._token = None if token == "" else checked_token("the token", token)
        self.metadata = (("authorization", f"Bearer {self._token}"),) if self._token else ()
        self.authority: str | None = None
        """The DNS name that resolved to this address. TLS checks the certificate against it."""
        self._name = os.urandom(16)
        _known[self._name] = self

    def at(self, address: str, authority: str | None = None, lanes: bool = True) -> "Endpoint":
        """Return an endpoint that has the same credentials and another address."""
        other = Endpoint(address, self._token or "", self.tls, self.lanes and lanes)
        other.authority = authority
        return other

    def pems(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Read the CA, the key and the certificate, in the order that gRPC takes them."""
        tls = self.tls or TLS()
        ca = None if tls.ca is None else read_certificates("the TLS ca", tls.ca)
        if tls.cert is None or tls.key is None:
            return ca, None, None
        cert = read_certificates("the TLS client certificate", tls.cert)
        return ca, read_key("the TLS client key", tls.key, cert), cert

    def open_channel(self, api: Any) -> Any:
        """Return a channel of `grpc` or of `grpc.aio`."""
        options: list[tuple[str, object]] = [*OPTIONS]
        # gRPC would also obey https_proxy and http_proxy, which are set for the web, and so would
        # show tokens and rows to a proxy that was never meant to see them.
        options.append(("grpc.enable_http_proxy", int(bool(os.environ.get("grpc_proxy")))))  # noqa: SIM112 (gRPC's name)
        if self.authority is not None:
            options.append(("grpc.default_authority", self.authority))
        if self.tls is None:
            return api.insecure_channel(self.address, options)
        from grpc import ssl_channel_credentials

        credentials = ssl_channel_credentials(*self.pems())
        return api.secure_channel(self.address, credentials, options)

    def ssl_context(self) -> ssl.SSLContext:
        """Return the TLS settings for lanes. They check the server's certificate as gRPC does."""
        ca, key, cert = self.pems()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # gRPC trusts any certificate that it is given, even one that is not a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if ca is not None:
            context.load_verify_locations(cadata=ca.decode())
        elif roots := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
            context.load_verify_locations(roots)
        else:
            context.load_default_certs()
        if key is not None and cert is not None:
            load_key("the TLS client key", context, cert, key)
        return context

    def tls_question(self) -> str:
        """Return a hint about TLS for an error message.

        A server that rejects a handshake only hangs up, so the hint lists the likely causes.
        """
        if self.tls is None:
            return "and does it want TLS"
        wanted = (
            "does it want a client certificate"
            if self.tls.cert is None
            else "do the certificates match"
        )
        return f"with TLS and a certificate that names that host, and {wanted}"

    def __reduce__(self) -> tuple[Any, ...]:
        tls = self.tls
        if tls is not None and isinstance(tls.key, bytes):
            tls = dataclasses.replace(tls, cert=None, key=None)
        return _find, (self._name, self.address, tls, self.lanes)


def _find(name: bytes, address: str, tls: TLS | None, lanes: bool = True) -> Endpoint:
    """Unpickle an endpoint. Reuse the original, with its secrets, if this process still has it."""
    return _known.get(name) or Endpoint(address, None, tls, lanes)


ForkingPickler.register(
    Endpoint, lambda self: (Endpoint, (self.address, self._token or "", self.tls, self.lanes))
)
