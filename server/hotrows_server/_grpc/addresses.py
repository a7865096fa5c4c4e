"""This module parses and checks the addresses that the server listens on."""

import errno
import ipaddress
import re
import socket
from typing import Any, NamedTuple

from hotrows import InvalidRequest, Unavailable
from hotrows._common.formatting import brief
from hotrows._wire.grpc_calls import resolve


def plain_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an IP address without its zone, and turn an IPv4-mapped one into IPv4."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


class Address(NamedTuple):
    """An `Address` is a host and a port. Its methods' errors name the command-line `option`."""

    host: str
    port: int

    @classmethod
    def parse(cls, option: str, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\[\]]+)):([0-9]{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise InvalidRequest(
                f"{option} must be HOST:PORT, like 127.0.0.1:50051, not {brief(text)}"
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            targets = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return False
        return all(plain_ip(str(target[4][0])).is_loopback for target in targets)

    def listen_error(self, option: str, error: Exception) -> Unavailable:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            return Unavailable(
                f"port {self.port} is already in use on {self.host}; stop what listens there, or "
                f"choose another with {option}"
            )
        return Unavailable(f"cannot listen on {self} ({error}); check {option}")

    def targets(self, option: str) -> list[tuple[socket.AddressFamily, Any]]:
        try:
            return resolve(self.host, self.port)
        except (OSError, UnicodeError) as error:
            raise self.listen_error(option, error) from None

    def require_free(self, option: str) -> tuple[socket.AddressFamily, Any]:
        """Return the first of the host's addresses that can be bound, or raise `Unavailable`.

        This check is needed because gRPC does not say why it failed to bind, and because it starts
        even if only one of a host name's addresses is free.
        """
        usable, failure = [], OSError("it has no address")
        for family, target in self.targets(option):
            try:
                with socket.socket(family) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(target)
                usable.append((family, target))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise self.listen_error(option, error) from None
                failure = error
        if not usable:
            raise self.listen_error(option, failure)
        return usable[0]
