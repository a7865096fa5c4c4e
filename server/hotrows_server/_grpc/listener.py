"""This module holds the server's configuration: its addresses, TLS, access rules and limits."""

import logging
from dataclasses import dataclass, field
from typing import Any, Self

from hotrows import InvalidRequest
from hotrows._common.certificates import read_certificates, read_key
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.auth import Access

_log = logging.getLogger("hotrows")


@dataclass(frozen=True)
class ServerTLS:
    """A `ServerTLS` holds the server's certificates and key, and the clients' CA for mutual TLS."""

    certificates: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None

    @classmethod
    def read(cls, cert: str | None, key: str | None, client_ca: str | None) -> Self | None:
        if cert is None and key is None and client_ca is None:
            return None
        if cert is None or key is None:
            raise InvalidRequest("TLS needs both --tls-cert and --tls-key")
        certificates = read_certificates("--tls-cert", cert)
        return cls(
            certificates,
            read_key("--tls-key", key, certificates),
            None if client_ca is None else read_certificates("--tls-client-ca", client_ca),
        )


@dataclass(frozen=True)
class ListenerConfig:
    """A `ListenerConfig` says where the server listens, and how it secures its connections."""

    address: Address
    tls: ServerTLS | None
    access: Access
    lane_port: int | None

    def check(self, insecure: bool) -> None:
        """Raise if the tables would be exposed by accident, or if a port is in use."""
        if not self.address.is_loopback:
            if not self.access.needs_token and not insecure:
                raise InvalidRequest(
                    f"--listen {self.address} is not loopback and there is no token, so anyone "
                    "who can reach it could read, change and drop every table; set HOTROWS_TOKEN "
                    "or HOTROWS_TOKEN_FILE, or pass --insecure"
                )
            if not self.access.needs_token:
                _log.warning("there is no token: whoever can connect to %s is let in", self.address)
            elif self.tls is None:
                _log.warning("there is no TLS: tokens and rows cross the network in the clear")
        self.address.require_free("--listen")
        if self.lane_port:
            if self.lane_port == self.address.port:
                raise InvalidRequest(f"--lane-port {self.lane_port} is the port of --listen too")
            self.address._replace(port=self.lane_port).require_free("--lane-port")

    def bind(self, server: Any) -> Address:
        """Add the address to a gRPC server, and return it with the port that was bound."""
        import grpc  # This import is local, so that the other commands start sooner.

        try:
            if (tls := self.tls) is None:
                port = server.add_insecure_port(str(self.address))
            else:
                credentials = grpc.ssl_server_credentials(
                    [(tls.key, tls.certificates)], tls.client_ca, tls.client_ca is not None
                )
                port = server.add_secure_port(str(self.address), credentials)
        except RuntimeError as error:
            self.address.require_free("--listen")
            if self.tls is not None:
                raise InvalidRequest(
                    "gRPC cannot use --tls-cert and --tls-key; it takes RSA and ECDSA keys"
                ) from None
            raise self.address.listen_error("--listen", error) from None
        return self.address._replace(port=port)

    def __str__(self) -> str:
        tls = "no TLS" if self.tls is None else "mutual TLS" if self.tls.client_ca else "TLS"
        token = "a token is needed" if self.access.needs_token else "no token is needed"
        return f"{tls}, {token}{', read-only' if self.access.read_only else ''}"
